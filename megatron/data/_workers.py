"""Loader workers that outlive a request to stop."""

import os
import signal
import threading


def leave_signals_to_the_rank(worker_id: int) -> None:
    """Terminals and schedulers signal all of a job's processes, yet its last step needs data.

    SIGTERM from the rank itself still ends the worker, as that is how PyTorch cleans up.
    """
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    if hasattr(signal, "sigwaitinfo"):  # macOS has none
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        threading.Thread(target=_obey_only, args=(os.getppid(),), daemon=True).start()


def _obey_only(parent: int) -> None:
    while signal.sigwaitinfo([signal.SIGTERM]).si_pid != parent:
        pass
    os._exit(0)
