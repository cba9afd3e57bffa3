from outlast.run.journal import events as ev
from outlast.run.settings import load_settings
from support.supervising import supervising


def test_a_drained_spare_is_dropped_unless_most_nodes_are_draining(tmp_path):
    settings = load_settings("toy", [f"run.dir={tmp_path}", "cluster.nodes=2", "cluster.spares=2"])
    with supervising(settings, list("abcd")) as parts:
        pool, events = parts.pool, parts.events
        pool.activate(["a", "b"])

        def drain(nodes):
            pool.note_drained(dict.fromkeys(nodes, "firmware"), of=4)
            pool.drop_unfit_spares()
            return pool.spares, [node for node in pool.active if pool.findings.of(node)]

        assert drain("ac") == (["d"], ["a"])
        assert drain("abcd") == drain("abc") == (["c", "d"], [])
        assert drain("d") == (["c"], [])
    assert sum("nodes (firmware)" in e.text for e in events if isinstance(e, ev.Notice)) == 1
    assert not pool.exclusions().nodes
