"""The steps that take a template from `building` to `ready`. They run in the porter."""
