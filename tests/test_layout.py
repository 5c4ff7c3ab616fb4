import ast
import collections
from pathlib import Path

import elastic_fsm


def test_no_two_classes_of_the_package_share_a_name():
    sources = [ast.parse(path.read_bytes()) for path in Path(elastic_fsm.__file__).parent.rglob("*.py")]
    names = [node.name for source in sources for node in ast.walk(source) if isinstance(node, ast.ClassDef)]
    assert len(names) > 100
    assert [name for name, count in collections.Counter(names).items() if count > 1] == []
