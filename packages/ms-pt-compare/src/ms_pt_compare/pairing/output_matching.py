"""Which of the target's outputs corresponds to each of the reference's."""

_CACHE_KEYS = ("['past_key_values']", "['cache_params']")


def is_cache_path(tree_path: str) -> bool:
    return tree_path.startswith(_CACHE_KEYS)


def match_outputs(target_paths: list[str], reference_paths: list[str]) -> dict[int, int]:
    """The target's index by the reference's: by tree path where both use keys, and else by position."""
    shorter, longer = sorted((set(target_paths), set(reference_paths)), key=len)
    if shorter == longer or (shorter < longer and all(path.startswith("['") for path in longer)):
        return {
            index: target_paths.index(path) for index, path in enumerate(reference_paths) if path in shorter
        }
    indices = [index for index, path in enumerate(reference_paths) if not is_cache_path(path)]
    if len(indices) != len(target_paths):  # otherwise the target returns everything but the cache
        indices = list(range(len(reference_paths)))
    return dict(zip(indices, range(len(target_paths)), strict=False))


def lacks_only_cache(target_paths: list[str], reference_paths: list[str]) -> bool:
    """Whether a cache is returned depends on a default, `use_cache`, that a port may change."""
    matches = match_outputs(target_paths, reference_paths)
    missing_paths = [path for index, path in enumerate(reference_paths) if index not in matches]
    return (
        len(matches) == len(target_paths) and bool(missing_paths) and all(map(is_cache_path, missing_paths))
    )
