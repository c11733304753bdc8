"""The `Template` builder of the E2B SDK. It translates a build into an ordinary template version."""
