"""The decision whether the two modes differ."""
