"""All that is specific to a processor or an operating system."""
