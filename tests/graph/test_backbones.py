"""INI backbones: names, cuts, freezing, their own weights, and what is rejected."""

import numpy as np
import pytest

from nntrainer_cli import Model
from nntrainer_cli.errors import InputError, NNTrainerWarning
from tests.interchange.support import random_weights
from tests.support import compiled, nntrainer

pytestmark = pytest.mark.filterwarnings("error::nntrainer_cli.errors.NNTrainerWarning")

DENSE = "type=fully_connected unit=3"
INPUT = "[in] type=input input_shape=3"
RESIDUAL = f"[p] {DENSE} [q] {DENSE} [sum] type=addition input_layers=p,q"
#: Its branches come out of a `.bin` in another order than they are written in.
BRANCHING = (
    f"[first] {DENSE} [left] {DENSE} [right] {DENSE} input_layers=first "
    f"[sum] type=addition input_layers=left,right [top] {DENSE}"
)


@pytest.fixture
def write(tmp_path):
    def write(name, words):
        path = tmp_path / f"{name}.ini"
        path.parent.mkdir(exist_ok=True)
        path.write_text("\n".join(["[model]", *words.split()]))
        return path

    return write


def graph_of(path):
    return compiled(path).graph


def wiring(path):
    """What each written layer reads, seen through the generated fan-outs."""
    nodes = [node for node in graph_of(path).written if not node.origin]
    return {node.name: [name.partition("/generated")[0] for name, _ in node.inputs] for node in nodes}


def trained(path):
    return {weight.owner for weight in graph_of(path).weights.values() if weight.trainable}


def weights_of(path):
    return Model.load(path, threads=1).get_weights()


def test_a_second_copy_is_wired_to_its_own_layers(write):
    write("block", RESIDUAL)
    path = write(
        "top", f"{INPUT} [a] backbone=block.ini [b] backbone=block.ini [y] type=add input_layers=a,b/q"
    )
    assert wiring(path) == {
        **{"in": [], "p": ["in"], "q": ["p"], "sum": ["p", "q"]},
        **{"b/p": ["sum"], "b/q": ["b/p"], "b/sum": ["b/p", "b/q"], "y": ["sum", "b/q"]},
    }


def test_a_copy_may_read_the_first_copy_by_a_name_that_it_has_too(write):
    write("block", RESIDUAL)
    path = write("top", f"{INPUT} [a] backbone=block.ini [b] backbone=block.ini input_layers=q")
    assert wiring(path)["b/p"] == ["q"]


def test_nntrainers_numbered_names_are_accepted(write):
    write("pair", f"[p] {DENSE} [q] {DENSE}")
    path = write(
        "top", f"{INPUT} [a] backbone=pair.ini [b] backbone=pair.ini [y] type=add input_layers=p0,q1"
    )
    assert wiring(path)["y"] == ["b/p", "b/q"]


def test_nested_backbones_answer_to_their_full_names(write):
    write("parts/block", RESIDUAL)
    write("parts/stage", "[one] backbone=block.ini [two] backbone=block.ini")
    reads = "s/one/p,s/two/q,t/one,t/two/p"
    path = write(
        "top",
        f"freeze=s/one,t/two/q {INPUT} [s] backbone=parts/stage.ini [t] backbone=parts/stage.ini "
        f"[y] type=addition input_layers={reads}",
    )
    assert wiring(path)["y"] == ["p", "two/q", "t/sum", "t/two/p"]
    assert trained(path) == {"two/p", "two/q", "t/p", "t/q", "t/two/p"}


def test_a_nested_backbone_is_looked_for_beside_the_top_file_first(write):
    write("leaf", f"[near_top] {DENSE}")
    write("parts/leaf", f"[near_stage] {DENSE}")
    write("parts/stage", "[inner] backbone=leaf.ini")
    assert "near_top" in wiring(write("top", f"{INPUT} [s] backbone=parts/stage.ini"))


def test_sharing_stays_inside_a_copy_unless_it_names_an_outer_layer(write):
    write("block", f"[p] {DENSE} [q] {DENSE} shared_from=p [r] {DENSE} shared_from=stem")
    path = write(
        "top",
        f"[stem] {DENSE} input_shape=3 [a] backbone=block.ini [b] backbone=block.ini [y] {DENSE} shared_from=a/p",
    )
    users = {name: set(w.users) for name, w in graph_of(path).weights.items() if w.role == "weight"}
    assert users == {
        "stem:weight": {"stem", "r", "b/r"},
        "p:weight": {"p", "q", "y"},
        "b/p:weight": {"b/p", "b/q"},
    }


def test_cuts(write):
    write("net", f"{INPUT} {BRANCHING}")
    assert list(wiring(write("a", "[b] backbone=net.ini output_layer=Right"))) == ["in", "first", "right"]
    assert list(wiring(write("b", "[b] backbone=net.ini InputLayer=top input_shape=5"))) == ["top"]
    write("two", "[base] backbone=net.ini output_layer=sum [more] type=sin [last] type=cos")
    assert list(wiring(write("c", "[b] backbone=two.ini output_layer=base")))[-1] == "sum"
    with pytest.raises(InputError, match="drops 'first', which 'right' reads"):
        wiring(write("d", "[b] backbone=net.ini input_layer=left input_shape=3"))
    with pytest.raises(InputError, match="did you mean 'right'"):
        wiring(write("e", "[b] backbone=net.ini output_layer=rigth"))


def test_freezing(write):
    write("net", f"{INPUT} {BRANCHING}")
    assert trained(write("a", "[b] backbone=net.ini freeze=*t unfreeze=Left")) == {"left", "top"}
    assert trained(write("b", "unfreeze=b/top [b] backbone=net.ini trainable=false")) == {"top"}
    with pytest.raises(InputError, match=r"'layer4.\*' matches no layer"):
        trained(write("c", "[b] backbone=net.ini freeze=layer4.*"))


@pytest.mark.parametrize("suffix", ["bin", "safetensors"])
@pytest.mark.parametrize(
    "cut", ["", "output_layer=right", "output_layer=left input_shape=2:3", "input_layer=top input_shape=3"]
)
def test_own_weights(write, tmp_path, cut, suffix):
    stored = random_weights(write("net", f"{INPUT} {BRANCHING}"), tmp_path / f"net.{suffix}")
    found = weights_of(write("top", f"[b] backbone=net.ini weights=net.{suffix} {cut} [head] {DENSE}"))
    assert not found.pop("head:bias").any() and found.pop("head:weight").any() and found
    np.testing.assert_equal(found, {name: stored[name] for name in found})


@pytest.mark.parametrize("suffix", ["bin", "safetensors"])
def test_a_fragment_used_twice_and_nested_brings_its_weights_each_time(write, tmp_path, suffix):
    write("part", BRANCHING)
    stored = random_weights(write("whole", f"{INPUT} [b] backbone=part.ini"), tmp_path / f"part.{suffix}")
    use = f"backbone=part.ini weights=part.{suffix}"
    write("stage", f"[a] {use} [b] {use} output_layer=left")
    found = weights_of(write("top", f"[first] {DENSE} input_shape=3 [s] backbone=stage.ini"))
    inner = {name: array for name, array in found.items() if name.startswith("s/")}
    assert len(inner) == 12
    np.testing.assert_equal(inner, {name: stored[name.rpartition("/")[2]] for name in inner})


@pytest.mark.parametrize("suffix", ["bin", "safetensors"])
def test_a_shared_weight_outlives_the_layer_that_it_is_named_after(write, tmp_path, suffix):
    net = write("net", f"{INPUT} [p] {DENSE} shared_from=r [q] {DENSE} [r] {DENSE}")
    stored = random_weights(net, tmp_path / f"net.{suffix}")
    found = weights_of(write("top", f"[b] backbone=net.ini weights=net.{suffix} output_layer=q"))
    np.testing.assert_equal(found["p:weight"], stored["r:weight"])


def test_the_outer_file_wins_and_the_models_own_over_both(write, tmp_path):
    random_weights(write("inner", f"[p] {DENSE} input_shape=3"), tmp_path / "inner.bin", 1)
    middle = write("middle", "[b] backbone=inner.ini weights=inner.bin")
    stored = random_weights(middle, tmp_path / "middle.bin", 2)
    top = write("top", "[m] backbone=middle.ini weights=middle.bin")
    np.testing.assert_equal(weights_of(top), stored)
    own = random_weights(top, tmp_path / "top.bin", 3)
    (tmp_path / "middle.bin").unlink()
    np.testing.assert_equal(Model.load(top).load_weights(tmp_path / "top.bin").get_weights(), own)


def test_weights_that_do_not_fit_are_blamed_on_the_key(write, tmp_path):
    random_weights(write("net", f"[p] {DENSE} input_shape=3"), tmp_path / "net.bin")
    with pytest.raises(InputError, match=r"\[b\] weights = net.bin: .*\(3, 3\).*\(4, 3\)$"):
        weights_of(write("a", "[b] backbone=net.ini weights=net.bin input_shape=4"))
    with pytest.raises(InputError, match=r"\[b\] weights = gone.bin: .*No such file"):
        weights_of(write("b", "[b] backbone=net.ini weights=gone.bin"))


@pytest.mark.parametrize(
    "key",
    [
        "ScaleSize=0.5",
        "Preload=true",
        "activation=relu",
        "wieghts=x.bin",
        "OutputLayer=gone",
        "input_layers=in",
    ],
)
def test_what_nntrainer_ignores_loads_with_a_warning(write, key):
    write("part", f"[p] {DENSE} input_layers=in")
    with pytest.warns(NNTrainerWarning, match=f"(?i){key.partition('=')[0]} = .*no effect"):
        assert wiring(write("top", f"{INPUT} [b] type=any backbone=part.ini {key}")) == {
            "in": [],
            "p": ["in"],
        }


def test_an_input_that_the_backbone_passes_by_is_pointed_out(write):
    write("net", f"[p] {DENSE} input_shape=3")
    with pytest.warns(NNTrainerWarning, match="set 'input_layers = in' there"):
        wiring(write("a", f"{INPUT} [b] backbone=net.ini"))
    assert wiring(write("b", f"{INPUT} [b] backbone=net.ini input_layers=in"))["p"] == ["in"]


def test_rejections(write):
    def error(words):
        return nntrainer("check", write("top", f"{INPUT} {words}"), status=2).err

    assert "nntrainer import" in error("[b] backbone=mobilenet.onnx")
    assert "cannot read" in error("[b] backbone=gone.ini")
    write("a", "[b] backbone=top.ini")
    assert "a.ini -> " in error("[b] backbone=a.ini")
    write("empty", "")
    assert "has no layer" in error("[b] backbone=empty.ini")
    write("level0", "[p] type=sin")
    for level in range(1, 20):
        write(f"level{level}", " ".join(f"[{name}] backbone=level{level - 1}.ini" for name in "abcdefgh"))
    assert "nest at most" in error("[b] backbone=level19.ini")
    write("level0", "[p] type=never_made")
    assert "at most 20000 layers" in error("[b] backbone=level9.ini")
