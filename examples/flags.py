"""The command line that the examples share. They are plain TensorFlow: start them with `resilient-tf run`."""

import argparse

import tensorflow.compat.v1 as tf


def start_task(**more_flags):
    """Starts this task's server. A parameter server stays in here; a worker gets its flags back."""
    parser = argparse.ArgumentParser()
    parser.add_argument("--job_name", choices=["ps", "worker"], required=True)
    parser.add_argument("--task_index", type=int, default=0)
    parser.add_argument("--ps_hosts", required=True)
    parser.add_argument("--worker_hosts", required=True)
    parser.add_argument("--steps", type=int, default=200)
    for name, default in more_flags.items():
        parser.add_argument(f"--{name}", default=default)
    flags = parser.parse_args()

    tf.disable_v2_behavior()
    cluster = tf.train.ClusterSpec({"ps": flags.ps_hosts.split(","), "worker": flags.worker_hosts.split(",")})
    flags.server = tf.train.Server(cluster, job_name=flags.job_name, task_index=flags.task_index)
    if flags.job_name == "ps":
        flags.server.join()
        raise SystemExit(0)
    flags.is_chief = flags.task_index == 0
    flags.workers = cluster.num_tasks("worker")
    flags.device = f"/job:worker/task:{flags.task_index}"
    flags.setter = tf.train.replica_device_setter(cluster=cluster, worker_device=flags.device)
    return flags


def line_fitting_loss(inputs=None):
    """The loss of a linear model on points of a known plane."""
    inputs = tf.random.normal([16, 4]) if inputs is None else inputs
    weights = tf.get_variable("weights", [4, 1])
    return tf.reduce_mean(tf.square(tf.matmul(inputs, weights) - tf.reduce_sum(inputs, 1, keepdims=True)))
