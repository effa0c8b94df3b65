import numpy as np
import pytest
from hypothesis import given, settings, strategies as some
from scipy.spatial import KDTree

from pdeinfer import stokes as st
from pdeinfer.linalg import threads
from pdeinfer.mesh import cube
from pdeinfer.stokes.discretisation.nodes import Nodes

DOMAINS = [
    st.Box((0, -1), (3, 1), (3, 2)),
    st.Box((0, 0, 0), (1, 2, 1)),
    st.Annulus(1, 2, (1, 5)),
    st.Annulus(1, 2, angles=(2.5, 6.5)),
    st.Shell(1, 2, (1, 1)),
]


def random_mesh(domain, seed):
    rng, mesh = np.random.default_rng(seed), st.Mesh(domain)
    for _ in range(7 - domain.dim):
        finest = np.flatnonzero(mesh.levels >= mesh.levels.max() - 1)
        mesh = mesh.adapt(np.isin(mesh.leaves, rng.choice(finest, 2)), rng.random(mesh.cell_count) < 0.7)
    return mesh


@given(some.sampled_from(DOMAINS), some.integers(0, 10**6))
def test_adapted_meshes_cover_the_domain_and_are_balanced(domain, seed):
    mesh = random_mesh(domain, seed)
    assert np.sum(0.5 ** (domain.dim * mesh.forest.levels.astype(int))) == domain.patches * domain.roots.prod()
    assert np.array_equal(mesh.forest.find(*domain.locate(mesh.centres))[0], mesh.leaves)
    marks = mesh.positions(cube.lattice(5, domain.dim) / 4).reshape(-1, domain.dim)
    touching = KDTree(marks).query_pairs(1e-9, output_type="ndarray") // 5**domain.dim
    assert np.abs(np.diff(mesh.levels[touching])).max() <= 1


@settings(max_examples=25)
@given(some.sampled_from(DOMAINS), some.integers(1, 4), some.integers(0, 10**6))
def test_functions_are_continuous_across_seams_and_hanging_nodes(domain, degree, seed):
    mesh = random_mesh(domain, seed)
    nodes = Nodes(mesh.forest, mesh.leaves, degree, mesh.comm)
    field = np.random.default_rng(seed).normal(size=nodes.size)
    nodes.expand(field)
    xi = cube.lattice(7, domain.dim) / 6
    xi = xi[(xi % 1 == 0).any(axis=1)]
    values = (field[nodes.cells] @ cube.shape_values(degree, xi).T).ravel()
    same = KDTree(mesh.positions(xi).reshape(-1, domain.dim)).query_pairs(1e-9, output_type="ndarray")
    assert np.abs(np.diff(values[same])).max() < 1e-11


def test_coarsening_undoes_refinement():
    mesh = random_mesh(DOMAINS[4], 1)
    assert np.array_equal(mesh.adapt(True).adapt(coarsen=True).centres, mesh.centres)


def test_a_thin_weak_zone_is_found_from_a_coarse_mesh():
    def distance(x):
        return x[..., 0] - 0.3 * x[..., 1] - 0.3137

    mesh = st.Mesh(st.Box((0, 0), (1, 1))).refine_to(st.near(distance, 1 / 500, width=1e-4))
    y = np.linspace(0, 1, 1000)
    on_zone = mesh.forest.find(*mesh.domain.locate(np.column_stack([0.3137 + 0.3 * y, y])))[0]
    assert mesh.sizes[on_zone].max() <= 1 / 256
    assert mesh.cell_count < 512**2 / 30


def test_adapt_takes_the_stated_fractions():
    mesh = st.Mesh(st.Box((0, 0), (1, 1), 8))
    adapted = st.adapt(mesh, mesh.centres[:, 0], refine=0.25, coarsen=0.5)
    assert np.unique(adapted.levels, return_counts=True)[1].tolist() == [8, 16, 64]
    assert adapted.centres[adapted.levels == 1, 0].min() > 0.75


def test_threads_of_a_phase_never_share_a_node(monkeypatch):
    monkeypatch.setattr(threads, "COUNT", 5)
    monkeypatch.setattr(threads, "GRAIN", 50)
    mesh = random_mesh(DOMAINS[1], 3).adapt(True)
    targets = Nodes(mesh.forest, mesh.leaves, 2, mesh.comm).cells
    phases = threads.phases(targets)
    assert len(phases[0]) == 5
    assert sorted(row for phase in phases for (rows,) in phase for row in rows) == list(range(len(targets)))
    for phase in phases:
        touched = np.concatenate([np.unique(targets[rows]) for (rows,) in phase])
        assert len(touched) == len(set(touched))


def test_a_mesh_too_large_for_memory_is_refused_with_the_estimate():
    with pytest.raises(MemoryError, match=r"68,719,476,736 cells .* needs about [\d,.]+ GB"):
        st.Mesh(st.Box((0, 0, 0), (1, 1, 1)), 12)
    with pytest.raises(MemoryError, match="degree 400"):
        st.Stokes(st.Mesh(st.Box((0, 0, 0), (1, 1, 1), 16)), st.NoSlip(), degree=400)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: st.Box((0, 0), (1, 0)), "must be finite and exceed"),
        (lambda: st.Box((0,), (1,)), "2 or 3 coordinates"),
        (lambda: st.Box((0, 0), (1, 1), (2, 0)), "positive whole numbers"),
        (lambda: st.Annulus(2, 1), "inner < outer"),
        (lambda: st.Annulus(1, 2, angles=(0, 230)), "radians"),
        (lambda: st.Annulus(1, 2, (1, 2)), "90 degrees"),
        (lambda: st.Mesh(DOMAINS[0]).adapt([0, 1]), "one boolean per cell"),
        (lambda: st.Mesh(DOMAINS[0]).refine_to(0.0), "size must be positive"),
        (lambda: st.Mesh(DOMAINS[0]).refine_to(lambda x: 1e-30 + np.abs(x).sum(axis=-1)), "too fine"),
    ],
)
def test_bad_meshes_are_refused(build, message):
    with pytest.raises(ValueError, match=message):
        build()
