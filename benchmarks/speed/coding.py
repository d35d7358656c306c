"""Coders and dictionary learning, on SIFT of Corel-10 and on patches of palms."""

from functools import partial

import numpy as np

from benchmarks.speed.harness import PIXELS, SIFT, create_coder, format_speedup, time_interleaved
from dsc.batches import split_into_batches
from dsc.features.coding.codebook import LOCAL_RIDGE, Codebook
from dsc.features.coding.coder import Coder
from dsc.features.coding.codes import concatenate_codes
from dsc.features.coding.dictionary import learn_dictionary
from dsc.features.coding.pca import normalize_rows
from dsc.features.coding.pyramid import PyramidChannel
from dsc.papers.m_ksr.matching_pursuit import solve_omp

DESCRIPTOR_CASES = (SIFT, 1024), (PIXELS, 600)


def compute_objective(atoms, descriptors, codes, lam=0.0, ridge=0.0):
    error = ((descriptors - codes @ atoms.astype(float)) ** 2).sum()
    values = codes.data.astype(float)
    return float(error + lam * np.abs(values).sum() + ridge * values @ values) / len(descriptors)


def _compare_coder(descriptor_type, atoms, descriptors, run_dsc, peer_run, lam=0.0, ridge=0.0):
    """Return a table row in µs per descriptor, including both sides' precomputation on atoms."""
    [(dsc_seconds, codes)], (peer_seconds, peer_codes) = time_interleaved(run_dsc), peer_run
    return {
        "Input": descriptor_type,
        "Atoms": len(atoms),
        "dsc": 1e6 * dsc_seconds / len(descriptors),
        "Peer": 1e6 * peer_seconds / len(descriptors),
        "Ratio": format_speedup(peer_seconds, dsc_seconds),
        "Objective": format(
            compute_objective(atoms, descriptors, codes.to_csr(len(atoms)), lam, ridge), ".6f"
        ),
        "Peer's": f"{compute_objective(atoms, descriptors, peer_codes, lam, ridge):.6f}",
    }


def _encode(coder, atoms, descriptors):
    return Codebook(coder, atoms).encode(descriptors)


def measure_coders(inputs):
    """µs per descriptor, and the objective that each side reaches."""
    return [*_compare_lasso(inputs), *_compare_llc(inputs), *_compare_pursuit(inputs)]


def _compare_lasso(inputs):
    for name, method, ridge in (
        ("Lasso", "scspm", 0.0),
        ("Non-negative elastic net", "nensc", 0.1),
    ):
        for descriptor_type, atom_count in DESCRIPTOR_CASES:
            coder = create_coder(
                method, atoms=atom_count, **({} if method == "scspm" else {"beta": ridge})
            )
            atoms, descriptors = (
                inputs.get_codebook(coder, descriptor_type).atoms,
                inputs.get_descriptors(descriptor_type)[1],
            )
            run_dsc = partial(_encode, coder, atoms, descriptors)
            peer_run = inputs.time_peer(
                "solve_spams_lasso", atoms, descriptors, ridge, coder.nonnegative_codes
            )
            yield {"Problem": name} | _compare_coder(
                descriptor_type, atoms, descriptors, run_dsc, peer_run, coder.lam, ridge
            )


def encode_omp(atoms, descriptors, nonzeros):
    """Run orthogonal matching pursuit in blocks whose correlations fit in the CPU cache."""
    gram, blocks = atoms @ atoms.T, split_into_batches(descriptors, 2**19 // len(atoms))
    return concatenate_codes([solve_omp(gram, block @ atoms.T, nonzeros) for block in blocks])


def _compare_pursuit(inputs):
    """Compare at equal error: SPAMS selects its 10 atoms by another rule, so dsc may use more."""
    for descriptor_type, atom_count in DESCRIPTOR_CASES:
        atoms = normalize_rows(
            inputs.get_codebook(create_coder("scspm", atoms=atom_count), descriptor_type).atoms
        )
        descriptors = inputs.get_descriptors(descriptor_type)[1]
        peer_run = inputs.time_peer("solve_spams_pursuit", atoms, descriptors, 10)
        error, nonzero_count = compute_objective(atoms, descriptors, peer_run[1]), 10
        while (
            compute_objective(
                atoms, descriptors, encode_omp(atoms, descriptors, nonzero_count).to_csr(atom_count)
            )
            > error
        ):
            nonzero_count += 1
        run_dsc = partial(encode_omp, atoms, descriptors, nonzero_count)
        yield {"Problem": f"Pursuit, {nonzero_count} atoms"} | _compare_coder(
            descriptor_type, atoms, descriptors, run_dsc, peer_run
        )


def _compare_llc(inputs):
    for descriptor_type, atom_count in DESCRIPTOR_CASES:
        codebook = inputs.get_codebook(
            create_coder("llc", atoms=atom_count, faint_ridge=0), descriptor_type
        )
        descriptors = inputs.get_descriptors(descriptor_type)[1]
        run_dsc = partial(_encode, codebook.coder, codebook.atoms, descriptors)
        peer_run = inputs.time_peer("solve_faiss_llc", codebook.atoms, descriptors, LOCAL_RIDGE)
        yield {"Problem": "LLC"} | _compare_coder(
            descriptor_type, codebook.atoms, descriptors, run_dsc, peer_run
        )


def measure_dictionary_learning(inputs):
    """Seconds to the held-out lasso objective that dsc reaches on 100,000 templates.

    SPAMS's work is doubled until it reaches that, and its time is interpolated at the crossing.
    """
    (templates, held_out), coder = inputs.get_descriptors(), Coder(256)

    def compute_held_out_objective(atoms):
        return compute_objective(
            atoms, held_out, _encode(coder, atoms, held_out).to_csr(256), coder.lam
        )

    [(dsc_seconds, (codebook, _))] = time_interleaved(
        partial(learn_dictionary, coder, templates, PyramidChannel.rounds, 0)
    )
    target, times, objectives = compute_held_out_objective(codebook.atoms), [], []
    while not objectives or (objectives[-1] > target and times[-1] < 20 * dsc_seconds):
        arguments = templates, coder.atoms, inputs.select_size(400, 4) * 2 ** len(times)
        seconds, atoms = inputs.time_peer("learn_spams_dictionary", *arguments, run_count=1)
        times.append(seconds)
        objectives.append(compute_held_out_objective(atoms))
    peer_seconds = float(np.exp(np.interp(target, objectives[::-1], np.log(times[::-1]))))
    # Where SPAMS did not cross between two runs, its time is only a bound.
    bound_prefix = "> " if objectives[-1] > target else "< " if len(times) == 1 else ""
    yield {
        "Atoms": coder.atoms,
        "Objective": f"{target:.4f}",
        "dsc": dsc_seconds,
        "SPAMS `trainDL`": f"{bound_prefix}{peer_seconds:.1f}",
        "Ratio": bound_prefix + format_speedup(peer_seconds, dsc_seconds),
    }
