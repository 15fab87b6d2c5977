"""Every feature, timed beside its peers. It prints Markdown, and takes about 25 minutes."""

import os

# Where a host sets these, they halve the speed of NumPy's products. It reads them on import.
os.environ.pop("OPENBLAS_CORETYPE", None)
os.environ.pop("OPENBLAS_L2_SIZE", None)

from benches.suite import main

main()
