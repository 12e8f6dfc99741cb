"""Files survive crashes and releases, and bad ones are refused."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import numpyro.distributions as dist
import pytest
import xarray as xr
from scipy import stats

import bmxjax as bmx
from bmxjax.storage import encoding

# Written by the first release that had each format. Never write them again.
KEPT = Path(__file__).parent / "format_1"
X = np.linspace(0, 1, 6)
Y = np.array([0.9, 1.3, 1.0, 1.5, 1.3, 1.7])
AVERAGE = bmx.Average(
    {
        "flat": bmx.Model(lambda x, p: p["a"]),
        "sloped": bmx.Model(lambda x, p: p["a"] + p["b"] * x, prior={"b": dist.Normal(0, 1)}),
    },
    {"a": dist.Normal(0, 1)},
)


@pytest.fixture
def path(tmp_path):
    (tmp_path / "fit.nc").write_bytes((KEPT / "posterior.nc").read_bytes())
    return tmp_path / "fit.nc"


def test_a_posterior_of_format_1_opens():
    """It is fit(AVERAGE, Data(X, Y, 0.2), draws=50, chains=2)."""
    posterior = bmx.load(KEPT / "posterior.nc", model=AVERAGE)
    covariances = 0.04 * np.eye(6) + 1, 0.04 * np.eye(6) + 1 + np.outer(X, X)
    evidences = np.array([stats.multivariate_normal.pdf(Y, cov=each) for each in covariances])
    shares = evidences / evidences.sum()
    np.testing.assert_allclose([*posterior.model_probabilities.values()], shares)
    assert posterior.log_evidence == pytest.approx(np.log(evidences.mean()))
    at_zero = shares @ [np.linalg.solve(each, Y).sum() for each in covariances]
    assert posterior.predict([0.0]).mean[0] == pytest.approx(at_zero)
    assert posterior.summary().loc["a", "mean"] == pytest.approx(at_zero)


def test_a_stack_of_format_1_opens():
    """It is that posterior's stack, with Softmax(X) weights fitted by 2 chains of 200 draws."""
    stack = bmx.load(KEPT / "stack.nc", model=(AVERAGE, bmx.weights.Softmax(X)))
    curves = [fit.predict([2.0]).mean for fit in stack.fits.values()]
    assert curves[0] < stack.predict([2.0]).mean < curves[1]
    assert stack.weights.summary()["r_hat"].between(0.99, 1.05).all()


def test_a_batch_of_format_1_opens():
    """It is fit_batch of those data, and of their negative."""
    batch, first = bmx.load(KEPT / "batch.nc", AVERAGE), bmx.load(KEPT / "posterior.nc").summary()
    np.testing.assert_allclose(batch.summary()["mean"], np.r_[first["mean"], -first["mean"]])


def test_a_selection_of_format_1_opens():
    """It is a short Gibbs run of "y ~ center(x)", with GPrior() and Uniform()."""
    selection = bmx.load(KEPT / "selection.nc")
    line = stats.linregress(X, Y)
    odds = 7**2 / (1 + 6 * (1 - line.rvalue**2)) ** 2.5
    assert selection.top_models()["probability"][0] == pytest.approx(odds / (1 + odds))
    rise = selection.predict({"x": [1.5]}).mean[0] - Y.mean()
    assert rise == pytest.approx(odds / (1 + odds) * 6 / 7 * line.slope, rel=0.05)  # Few draws.
    assert selection.given("best").coefficients["mean"].item() == pytest.approx(6 / 7 * line.slope)


@pytest.mark.parametrize("name", ["selections.nc", "selections_sampled.nc"])
def test_selections_of_format_1_open(name):
    """They are select({"x": X}, {"up": Y, "down": -Y, "flat": 0 * Y}), GPrior() and Uniform()."""
    many, line = bmx.load(KEPT / name), stats.linregress(X, Y)
    odds = 7**2 / (1 + 6 * (1 - line.rvalue**2)) ** 2.5
    slope = odds / (1 + odds) * 6 / 7 * line.slope
    assert list(many.problems) == ["flat"]
    np.testing.assert_allclose(many.inclusion_probabilities["x"][:2], odds / (1 + odds))
    expected = np.multiply([1, -1], Y.mean() + slope)
    np.testing.assert_allclose(many.predict({"x": [1.5]}).mean[0, :2], expected, rtol=0.03)
    assert many["down"].given("best").coefficients["mean"].item() == pytest.approx(
        -6 / 7 * line.slope
    )


def test_selections_of_format_1_open_although_select_refuses_their_design():
    """Their terms are the powers 1 to 3 of the years 2000 to 2015."""
    many = bmx.load(KEPT / "selections_collinear.nc")
    stored = many.inclusion_probabilities.loc["down"]
    np.testing.assert_allclose(many["down"].inclusion_probabilities, stored, atol=1e-6)
    new = {"year": [2e3], "square": [4e6], "cube": [8e9]}
    assert many.predict(new).mean.sum() == pytest.approx(0, abs=1e-6)  # They are y and -y.


def test_a_formula_of_format_1_predicts_as_it_was_fitted():
    """It is "y ~ scale(`a b`) + exp10(z)" with GPrior(), where exp10(z) meant z ** 10."""
    z = np.cos(3 * X)
    design = np.column_stack([np.ones(6), X, z**10])
    expected = Y.mean() + 6 / 7 * (design @ np.linalg.lstsq(design, Y)[0] - Y.mean())
    full = bmx.load(KEPT / "formula.nc").given(["scale(`a b`)", "exp10(z)"])
    np.testing.assert_allclose(full.predict({"a b": X, "z": z}).mean, expected)


def test_an_optimum_of_format_1_opens():
    """It is optimize of the flat model alone, on Data(X, Y, 0.2)."""
    optimum, mode = bmx.load(KEPT / "optimum.nc"), Y.sum() / 6.04
    assert optimum.converged
    assert optimum.params["a"] == pytest.approx(mode)
    expected = stats.norm.logpdf(Y, mode, 0.2).sum() + stats.norm.logpdf(mode)
    assert optimum.log_density == pytest.approx(expected)


def list_keys(path):
    """Return the path to each entry of a file's record."""

    def walk(value, prefix):
        if isinstance(value, dict | list | tuple):
            for key, entry in value.items() if isinstance(value, dict) else enumerate(value):
                name = (*prefix, key) if isinstance(value, dict) else prefix
                yield from (name, *walk(entry, name))

    with xr.open_dataset(path, engine="h5netcdf", group="bmxjax") as group:
        return set(walk(encoding.decode({k: v.to_numpy() for k, v in group.items()}), ()))


@pytest.mark.parametrize("source", sorted(KEPT.glob("*.nc")), ids=lambda source: source.stem)
def test_saving_again_writes_every_key_of_format_1(source, tmp_path):
    bmx.save(bmx.load(source), tmp_path / "again.nc")
    assert list_keys(source) <= list_keys(tmp_path / "again.nc")


DYING = """
import os, resource, signal, sys
import bmxjax as bmx

assert not {"matplotlib", "xarray", "h5py", "pandas"} & set(sys.modules)
posterior = bmx.load(sys.argv[1]).given("flat")
bmx.save(posterior, sys.argv[1] + ".whole")
# The system signals when a write passes this size, which times the kill to the middle of a file.
signal.signal(signal.SIGXFSZ, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
bmx.save(posterior, sys.argv[1])
"""


@pytest.mark.skipif(os.name != "posix", reason="It needs signals.")
@pytest.mark.slow
def test_a_kill_in_the_middle_of_a_save_leaves_the_old_file(path):
    before = path.read_bytes()
    run = subprocess.run([sys.executable, "-c", DYING, path], capture_output=True, text=True)
    assert run.returncode == -signal.SIGKILL, run.stderr
    assert [each.stat().st_size for each in path.parent.glob(".*.partial")] == [4096]
    assert path.read_bytes() == before


@pytest.mark.skipif(os.name != "posix", reason="It needs links and modes.")
def test_saving_over_a_link_keeps_it_and_the_files_mode(path):
    path.chmod(0o640)
    (link := path.with_name("link.nc")).symlink_to(path)
    bmx.save(bmx.load(path).given("flat"), link)
    assert list(bmx.load(path).methods) == ["flat"]
    assert path.stat().st_mode & 0o777 == 0o640
    assert sorted(path.parent.iterdir()) == [path, link]


@pytest.mark.parametrize("share", [0, 0.01, 0.5, 0.999])
def test_a_truncated_file_is_refused(path, share):
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(ValueError, match=r"fit\.nc' is cut short"):
        bmx.load(path)


def test_a_changed_number_is_noticed(path):
    with h5py.File(path) as file:
        start = file["bmxjax/float64"].id.get_chunk_info(0).byte_offset
    content = bytearray(path.read_bytes())
    content[start + 20] ^= 1
    path.write_bytes(content)
    with pytest.raises(ValueError, match="damaged"):
        bmx.load(path)


def test_foreign_files_are_refused(path):
    xr.Dataset({"a": ("x", X)}).to_netcdf(path, engine="h5netcdf")
    with pytest.raises(ValueError, match=r"not written by bmxjax\.save"):
        bmx.load(path)
    path.write_text("x,y\n1,2\n")
    with pytest.raises(ValueError, match="not a netCDF-4 file"):
        bmx.load(path)


@pytest.mark.parametrize("change", [{"format": 1000}, {"kind": "Unheard"}])
def test_a_newer_file_is_refused(path, change):
    with h5py.File(path, "a") as file:
        file["bmxjax"].attrs.update(change)
    with pytest.raises(ValueError, match="upgrade bmxjax"):
        bmx.load(path)


def test_bad_arguments(path):
    with pytest.raises(TypeError, match=r"takes one of 'Posterior'.*got str"):
        bmx.save(str(path), bmx.load(path))
    for target in [path.parent, path.parent / "absent" / "fit.nc"]:
        with pytest.raises(ValueError, match="in a folder that exists"):
            bmx.save(bmx.load(path), target)
    with pytest.raises(FileNotFoundError):
        bmx.load(path.with_name("absent.nc"))
