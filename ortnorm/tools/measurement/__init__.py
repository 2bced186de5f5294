"""The accuracy, speed and memory measurements behind `verify`, `bench` and `zoo`."""
