"""The table of families in docs/targets.md: how a head is trained for each, and which engines then serve it.

It reads a folder of files named OWNER--MODEL_config.json, and ModelOpt's OWNER--MODEL_hf_quant_config.json.
"""

import argparse
import shutil
from collections import defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from specdec.heads.config import HeadConfig, provenance_for
from specdec.heads.eagle3 import Eagle3Head
from specdec.serving_engines.registry import ENGINES
from specdec.target.config_files import MODELOPT
from specdec.target.describe import describe_target
from specdec.target.engine_taps import first_release
from specdec.target.quantized import unsupported_quantization_reason

ENDING = "_config.json"


class Routes(NamedTuple):
    name: str
    family: str
    decoder: bool
    server: bool
    engines: tuple[str, ...]


def routes(config: Path) -> Routes:
    name = config.name.removesuffix(ENDING)
    with TemporaryDirectory() as folder:
        shutil.copy(config, Path(folder, "config.json"))
        if (quantization := config.with_name(f"{name}_{MODELOPT}")).exists():
            shutil.copy(quantization, Path(folder, MODELOPT))
        info = describe_target(folder)
    head = HeadConfig(**Eagle3Head.shape(info), specdec=provenance_for(info, "eagle3", 3))
    decoder, server = (
        not (info.unsupported_reason or unsupported_quantization_reason(info)),
        bool(first_release("vllm", info.architecture)),
    )
    engines = tuple(engine.title for engine in ENGINES.values() if not engine.incompatibilities(head, info))
    return Routes(name.rpartition("--")[2], info.whole_config.model_type, decoder, server, engines)


def share(flags: list[bool]) -> str:
    return "yes" if all(flags) else f"{sum(flags)} of {len(flags)}" if any(flags) else "no"


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", type=Path)
    files = sorted(parser.parse_args(argv).configs.glob(f"*{ENDING}"))
    families: dict[str, list[Routes]] = defaultdict(list)
    for found in map(routes, (path for path in files if not path.name.endswith(MODELOPT))):
        families[found.family].append(found)
    print("| `model_type` | Such as | Our decoder | Server | Engines for an EAGLE-3 head |\n|---|---|---|---|---|")
    for family, own in sorted(families.items()):
        example = min((each.name for each in own), key=len)
        engines = ", ".join(dict.fromkeys(engine for each in own for engine in each.engines)) or "none"
        decoder, server = share([each.decoder for each in own]), share([each.server for each in own])
        print(f"| `{family}` | {example} | {decoder} | {server} | {engines} |")
    routed = [[each.decoder or each.server for each in own] for own in families.values()]
    print(
        f"\n{sum(map(all, routed))} of the {len(routed)} families have a route, and so have "
        f"{sum(map(sum, routed))} of the {sum(map(len, routed))} configs."
    )


if __name__ == "__main__":
    main()
