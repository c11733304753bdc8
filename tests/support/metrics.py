from prometheus_client.parser import text_string_to_metric_families


def scrape(api, secret=None):
    """Each value by its name without the prefix, and the values of its labels in the order of their names."""
    answer = api.get(f"{api.origin}/metrics", headers={"Authorization": f"Bearer {secret or api.key}"})
    assert answer.status_code == 200, answer.text
    return {
        (each.name.removeprefix("kimo_"), *(value for _, value in sorted(each.labels.items()))): each.value
        for family in text_string_to_metric_families(answer.text)
        for each in family.samples
    }
