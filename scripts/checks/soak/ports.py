"""An InfiniBand port for each node, in files laid out as /sys/class/infiniband is."""

import os
from collections.abc import Iterable
from pathlib import Path


class Ports:
    def __init__(self, folder: Path, nodes: Iterable[str]) -> None:
        self._folder = folder
        self.down: set[str] = set()
        for node in nodes:
            (self._port(node) / "counters").mkdir(parents=True)
            self._write(node, "rate", "400 Gb/sec (4X NDR)")
            self._write(node, "link_layer", "InfiniBand")
            self._write(node, "counters/link_downed", "0")
            self.bring_up(node)

    @property
    def environment(self) -> dict[str, str]:
        """With this, agents watch these ports."""
        paths = [str(Path(__file__).with_name("stand_ins")), os.environ.get("PYTHONPATH")]
        return {"SOAK_PORTS": str(self._folder), "PYTHONPATH": os.pathsep.join(filter(None, paths))}

    def take_down(self, node: str) -> None:
        self.down.add(node)
        flaps = int((self._port(node) / "counters/link_downed").read_text())
        self._write(node, "state", "1: DOWN")
        self._write(node, "counters/link_downed", str(flaps + 1))

    def bring_up(self, node: str) -> None:
        self._write(node, "state", "4: ACTIVE")
        self.down.discard(node)

    def _port(self, node: str) -> Path:
        return self._folder / node / "mlx5_0/ports/1"

    def _write(self, node: str, name: str, text: str) -> None:
        partial = self._port(node) / "partial"
        partial.write_text(f"{text}\n")
        partial.replace(self._port(node) / name)
