def post_worker_init(worker):
    worker.log.info("Booted")
