"""One process's open calls, and the threads and tasks that wait for them."""
