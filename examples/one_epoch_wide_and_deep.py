"""A wide-and-deep Estimator that trains for one epoch on TFRecord files, each worker on its own.

With --elastic, the workers share the files through a queue, and so may come and go.
It needs TensorFlow 2.15 or earlier, and takes its cluster from TF_CONFIG. --prepare writes the files.
The variable `seen` counts each record's id, so the last checkpoint shows what was trained on.
"""

import argparse
import os
import random
import time

import tensorflow.compat.v1 as tf

USERS, ADS, FILES = 500, 200, 12
FEATURES = {name: tf.io.FixedLenFeature([1], tf.int64) for name in ("id", "user", "ad", "clicked")}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data_dir", required=True)
parser.add_argument("--model_dir")
parser.add_argument("--prepare", action="store_true")
parser.add_argument("--records", type=int, default=36_000)
parser.add_argument("--batch_size", type=int, default=20)
parser.add_argument("--step_secs", type=float, default=0.0, help="a pause, which stands for a larger model")
parser.add_argument("--elastic", action="store_true")
flags = parser.parse_args()
paths = [os.path.join(flags.data_dir, f"clicks-{number:02}.tfrecord") for number in range(FILES)]


def prepare():
    chance = random.Random(0)
    tf.io.gfile.makedirs(flags.data_dir)
    for number, path in enumerate(paths):
        with tf.io.TFRecordWriter(path) as writer:
            for index in range(number, flags.records, FILES):
                user, ad = chance.randrange(USERS), chance.randrange(ADS)
                clicked = chance.random() < 0.1 + 0.4 * (user % 2) + 0.3 * (ad % 3 == 0)
                example = tf.train.Example()
                for name, value in zip(FEATURES, (index, user, ad, int(clicked))):
                    example.features.feature[name].int64_list.value.append(value)
                writer.write(example.SerializeToString())


def read(files):
    return tf.data.Dataset.list_files(files).interleave(tf.data.TFRecordDataset, 2, num_parallel_calls=2)


def read_shared():
    import resilient_tf as rtf

    return rtf.data.elastic_dataset(rtf.data.file_ranges(paths, 32 << 10), rtf.data.read_tfrecords, seed=0)


def batches(records):
    def parse(records):
        features = tf.io.parse_example(records, FEATURES)
        return features, features.pop("clicked")

    return records.shuffle(1000).batch(flags.batch_size).map(parse, num_parallel_calls=2).prefetch(2)


class Pause(tf.train.SessionRunHook):
    def after_run(self, context, values):
        time.sleep(flags.step_secs)


def main():
    config = tf.estimator.RunConfig(flags.model_dir, save_checkpoints_secs=5)
    columns = tf.feature_column
    wide = [columns.categorical_column_with_identity(*each) for each in (("user", USERS), ("ad", ADS))]
    canned = tf.estimator.DNNLinearCombinedClassifier(
        linear_feature_columns=wide,
        dnn_feature_columns=[columns.embedding_column(each, 8) for each in wide],
        dnn_hidden_units=[16],
        input_layer_partitioner=tf.fixed_size_partitioner(2),
        config=config,
    )

    def model_fn(features, labels, mode, config):
        spec = canned.model_fn(features, labels, mode, config)
        if mode != tf.estimator.ModeKeys.TRAIN:
            return spec
        seen = tf.get_variable("seen", [flags.records], tf.int32, tf.zeros_initializer(), trainable=False)
        ids = tf.reshape(features["id"], [-1])
        with tf.control_dependencies([spec.train_op]):
            return spec._replace(train_op=tf.scatter_add(seen, ids, tf.ones_like(ids, tf.int32), True).op)

    own_files = paths[config.global_id_in_cluster or 0 :: max(config.num_worker_replicas, 1)]
    serving = tf.estimator.export.build_parsing_serving_input_receiver_fn(
        {name: FEATURES[name] for name in ("user", "ad")}
    )
    tf.estimator.train_and_evaluate(
        tf.estimator.Estimator(model_fn, config=config),
        tf.estimator.TrainSpec(
            lambda: batches(read_shared() if flags.elastic else read(own_files)), hooks=[Pause()]
        ),
        tf.estimator.EvalSpec(
            lambda: batches(read(paths[:1])),
            steps=20,
            exporters=tf.estimator.FinalExporter("final", serving),
            start_delay_secs=1,
            throttle_secs=5,
        ),
    )


if __name__ == "__main__":
    prepare() if flags.prepare else main()
