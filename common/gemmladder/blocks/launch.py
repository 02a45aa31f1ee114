"""How a block starts: after the kernel before it, and in step with its cluster. See lesson 13."""

from cutlass import cute


def wait_for_previous_kernel(dependent_launch: bool) -> None:
    """Comes before any access to global memory, which the previous kernel may still be using."""
    if dependent_launch:
        cute.arch.griddepcontrol_wait()


def let_next_kernel_start(dependent_launch: bool) -> None:
    """Its blocks start as soon as there is room for them, and run up to their own wait."""
    if dependent_launch:
        cute.arch.griddepcontrol_launch_dependents()


@cute.jit
def publish_barriers() -> None:
    """Nobody may use an mbarrier before it exists, in this block or in another of the cluster."""
    cute.arch.mbarrier_init_fence()  # which is all the release that the relaxed arrival needs
    cute.arch.sync_threads()
    if cute.arch.cluster_size() > 1:
        cute.arch.cluster_arrive_relaxed()
        cute.arch.cluster_wait()


def announce_barriers() -> None:
    """The first half of `publish_barriers`. It does not wait, so other set-up can follow it."""
    cute.arch.mbarrier_init_fence()
    cute.arch.cluster_arrive_relaxed()  # a plain block counts as a cluster of one


def wait_for_barriers() -> None:
    """The second half. Every thread calls it once, before its first use of an mbarrier."""
    cute.arch.cluster_wait()
