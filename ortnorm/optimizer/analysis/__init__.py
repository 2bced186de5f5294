"""Static analysis of each value's type, shape, contents and layout. A model's declared `value_info` is not trusted."""
