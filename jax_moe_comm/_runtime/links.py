"""What joins two GPUs of a host, from what CUDA and NVML each say."""

from collections.abc import Iterable

from jax_moe_comm._runtime import nccl, nvml


def survey(
    gpu: str, by_cuda: dict[str, str], peers: Iterable[str]
) -> tuple[dict[str, str], dict[str, str]]:
    """The links and NCCL's paths from `gpu` to `peers`, by bus id, but for those that are unknown.

    `by_cuda` lacks the GPUs that CUDA_VISIBLE_DEVICES hides.
    """
    links, paths = {gpu: "self"}, {gpu: "LOC"}
    for peer in sorted(set(peers) - {gpu}):
        by_nvml = nvml.link_between(gpu, peer)
        if link := by_cuda.get(peer, by_nvml):
            # CUDA tells NVLink by its atomics, which some driver settings report over PCIe too.
            links[peer] = "pcie" if link == "nvlink" and by_nvml != "nvlink" else link
        if by_nvml == "none":
            paths[peer] = nccl.DISCONNECTED
        elif by_nvml and (path := "NVL" if links[peer] == "nvlink" else nvml.pci_path(gpu, peer)):
            paths[peer] = path
    return links, paths
