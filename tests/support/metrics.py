from prometheus_client.parser import text_string_to_metric_families


def scrape(api, secret=None):
    """Return the values of /metrics.

    A key is the name without `kimo_`, followed by the label values in the order of the labels' names.
    """
    response = api.get(f"{api.origin}/metrics", headers={"Authorization": f"Bearer {secret or api.key}"})
    assert response.status_code == 200, response.text
    return {
        (each.name.removeprefix("kimo_"), *(value for _, value in sorted(each.labels.items()))): each.value
        for family in text_string_to_metric_families(response.text)
        for each in family.samples
    }
