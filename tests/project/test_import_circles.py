"""Following one concept should take few hops, so no large group of files may need each other."""

import grimp

LARGEST_CIRCLE = 3


def circles(graph):
    """The groups of files in which each leads to every other."""
    reach = {}
    for module in graph.modules:
        found, pending = {module}, [module]
        while pending:
            fresh = graph.find_modules_directly_imported_by(pending.pop()) - found
            found |= fresh
            pending += fresh
        reach[module] = found
    groups = {frozenset(other for other in reach[module] if module in reach[other]) for module in reach}
    return sorted(sorted(group) for group in groups if len(group) > 1)


def test_circles_are_found_whole_and_without_their_neighbours():
    graph = grimp.ImportGraph()
    for importer, imported in ["ab", "bc", "cd", "da", "de", "ef", "fe", "ga"]:
        graph.add_import(importer=importer, imported=imported)
    assert circles(graph) == [list("abcd"), list("ef")]


def test_no_import_circle_has_more_than_three_files():
    """Imports inside functions and under TYPE_CHECKING count too."""
    graph = grimp.build_graph("amp", cache_dir=None)
    assert [group for group in circles(graph) if len(group) > LARGEST_CIRCLE] == []
