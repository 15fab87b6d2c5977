"""Speed and memory, measured beside the peers. Run each as `python -m benches.NAME`."""
