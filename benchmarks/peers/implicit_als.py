"""implicit's ALS on a matrix of users by items. It writes each user's best unseen items."""

import json
import sys
import time

import numpy as np
import scipy.sparse
import threadpoolctl
from implicit.cpu.als import AlternatingLeastSquares

job = json.loads(sys.argv[1])
threadpoolctl.threadpool_limits(1, "blas")  # as implicit advises
had = scipy.sparse.csr_matrix(scipy.sparse.load_npz(job["matrix"]))
had.indices, had.indptr = had.indices.astype(np.int32), had.indptr.astype(np.int32)
model = AlternatingLeastSquares(
    factors=job["width"],
    regularization=job["penalty"],
    alpha=job["confidence"],
    iterations=job["passes"],
    num_threads=1,
    random_state=0,
)
started = time.process_time()
model.fit(had, show_progress=False)
seconds = time.process_time() - started
np.save(job["lists"], model.recommend(np.arange(had.shape[0]), had, N=job["k"])[0])
print(json.dumps({"seconds": seconds}))
