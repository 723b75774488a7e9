"""Interrupts, stops, threads and forks.

- `interrupts` holds the main thread's interrupt back while code has locks or workers in hand.
- `stopping` is the same signal for other threads. Its `check` delivers either, at a safe place.
- `threads` starts a thread under a `Stop`.
- `forking` has a fork wait until those threads are at such a place, and so hold no lock. It
  also keeps a child from using or freeing what is its parent's.
"""
