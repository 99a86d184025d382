"""ai.onnx.ml, as skl2onnx writes scikit-learn's models."""

import importlib
import warnings

import numpy as np
import pytest

from harness import assert_close
from onnx_text import assert_as_onnxruntime, onnx, run_onnxruntime, save

FEW = {"n_estimators": 5, "max_depth": 4}
# The number of classes, or 0 for a regression, and the pipeline's stages.
PIPELINES = {
    "logistic": (
        3,
        "impute.SimpleImputer",
        "preprocessing.StandardScaler",
        "linear_model.LogisticRegression",
    ),
    "forest": (3, ("ensemble.RandomForestClassifier", FEW)),
    "binary_boosting": (2, ("ensemble.GradientBoostingClassifier", FEW)),
    "svc": (3, "preprocessing.StandardScaler", ("svm.SVC", {"probability": True})),
    "binary_logistic": (2, "preprocessing.RobustScaler", "linear_model.LogisticRegression"),
    "ridge": (0, "preprocessing.MinMaxScaler", "preprocessing.PolynomialFeatures", "linear_model.Ridge"),
    "linear_svc": (3, "svm.LinearSVC"),
    "binary_ridge": (2, "preprocessing.Normalizer", "linear_model.RidgeClassifier"),
    "sgd": (3, "preprocessing.StandardScaler", ("linear_model.SGDClassifier", {"loss": "log_loss"})),
    "mlp": (3, "preprocessing.StandardScaler", "decomposition.PCA", "neural_network.MLPClassifier"),
    "binary_mlp": (2, "feature_selection.VarianceThreshold", "neural_network.MLPClassifier"),
    "binary_forest": (2, ("ensemble.ExtraTreesClassifier", FEW)),
    "tree": (4, "tree.DecisionTreeClassifier"),
    "boosting": (3, ("ensemble.GradientBoostingClassifier", FEW)),
    "boosted_regression": (0, ("ensemble.GradientBoostingRegressor", FEW)),
    "forest_regression": (0, ("ensemble.RandomForestRegressor", {"n_estimators": 20})),
    "ada_boost": (3, ("ensemble.AdaBoostClassifier", {"n_estimators": 4})),
    "binary_svc": (2, "preprocessing.StandardScaler", ("svm.SVC", {"kernel": "poly"})),
    "binary_svc_chances": (2, "preprocessing.StandardScaler", ("svm.SVC", {"probability": True})),
    "svc_votes": (4, "preprocessing.StandardScaler", ("svm.SVC", {"kernel": "sigmoid"})),
    "svr": (0, "preprocessing.StandardScaler", "svm.SVR"),
    "one_class": (0, "preprocessing.StandardScaler", "svm.OneClassSVM"),
    "bayes": (3, "naive_bayes.GaussianNB"),
    "binarized": (3, ("preprocessing.Binarizer", {"threshold": 100}), "naive_bayes.BernoulliNB"),
    "bins": (
        0,
        ("preprocessing.KBinsDiscretizer", {"encode": "onehot-dense"}),
        "linear_model.LinearRegression",
    ),
    "k_means": (0, ("cluster.KMeans", {"n_clusters": 3})),
    "neighbours": (3, "neighbors.KNeighborsClassifier"),
    "process": (0, "preprocessing.StandardScaler", "gaussian_process.GaussianProcessRegressor"),
    "isolation": (0, ("ensemble.IsolationForest", {"n_estimators": 3})),
}
QUICK = list(PIPELINES)[:4]


def stage(description):
    name, options = (description, {}) if isinstance(description, str) else description
    module, kind = name.split(".")
    made = getattr(importlib.import_module(f"sklearn.{module}"), kind)(**options)
    return made.set_params(random_state=0) if "random_state" in made.get_params() else made


def convert(mpc, rng, name):
    skl2onnx = pytest.importorskip("skl2onnx")
    from sklearn.pipeline import make_pipeline

    classes, *stages = PIPELINES[name]
    x = rng.standard_normal((140, 5), np.float32)
    scores = x @ rng.standard_normal((5, max(classes, 1))) + rng.standard_normal((140, 1))
    y = 10 + 3 * scores.argmax(1) if classes else scores[:, 0]
    x = 100 + 30 * x
    if "Imputer" in str(stages):
        x[::7, 2] = np.nan
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        pipeline = make_pipeline(*map(stage, stages)).fit(x[:120], y[:120])
        pipeline = pipeline if len(stages) > 1 else pipeline[0]
        types = [("X", skl2onnx.common.data_types.FloatTensorType([None, 5]))]
        model = skl2onnx.convert_sklearn(
            pipeline, initial_types=types, target_opset={"": 18, "ai.onnx.ml": 3}
        )
    onnx.save(model, mpc.folder / "model.onnx")
    return mpc.folder / "model.onnx", {"X": x[120:]}


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[] if n in QUICK else pytest.mark.slow) for n in PIPELINES]
)
def test_pipelines(mpc, rng, target, name):
    """At the default precision. A ZipMap's rows stay a tensor."""
    path, inputs = convert(mpc, rng, name)
    outputs = mpc.run(path, inputs, target=target, set={"X.0": 20})
    for output, value in run_onnxruntime(path, inputs).items():
        value = np.float32([list(row.values()) for row in value]) if isinstance(value, list) else value
        assert_close(outputs[output], value, "fp32", output)


def test_forms_that_other_converters_write(mpc, target):
    x = np.float32([[0, 1, np.nan], [2, -1, 1], [1, 0, 0], [np.nan, 5, 2], [0.5, 2, 3]])
    inputs = {"x": x, "whole": np.nan_to_num(x), "ids": np.array([[7, 3], [5, 4]])}
    trees = """nodes_treeids=[3, 3, 3, 3, 3, 1, 1, 1], nodes_nodeids=[0, 4, 2, 1, 3, 0, 1, 2],
        nodes_featureids=[0, 0, 2, 0, 0, 1, 0, 0], nodes_values=[1.0, 0.0, 1.0, 0.0, 0.0, 1.0, 0.0, 0.0],
        nodes_modes=["BRANCH_{}", "LEAF", "BRANCH_{}", "LEAF", "LEAF", "BRANCH_{}", "LEAF", "LEAF"],
        nodes_truenodeids=[4, 0, 1, 0, 0, 1, 0, 0], nodes_falsenodeids=[2, 0, 3, 0, 0, 2, 0, 0],
        nodes_missing_value_tracks_true=[1, 0, 0, 0, 0, 0, 0, 0], n_targets=2,
        target_treeids=[3, 3, 3, 1, 1, 1], target_nodeids=[4, 1, 3, 1, 2, 2], target_ids=[0, 1, 0, 1, 0, 1],
        target_weights=[1.0, 2.0, -3.0, 4.0, 5.0, -6.0]"""
    nodes = [
        f'TreeEnsembleRegressor<{trees.format("LT", "EQ", "GTE")}, aggregate_function="MAX", '
        "base_values=[0.5, 1.0]>(x)",
        f'TreeEnsembleRegressor<{trees.format("GT", "NEQ", "LEQ")}, aggregate_function="AVERAGE">(x)',
        "OneHotEncoder<cats_int64s=[3, 4, 7]>(ids)",
        "LabelEncoder<keys_int64s=[3, 7], values_floats=[0.5, 2.0], default_float=9.0>(ids)",
        "FeatureVectorizer<inputdimensions=[2, 4]>(whole, whole)",
        'Normalizer<norm="MAX">(whole)',
        "Imputer<imputed_value_int64s=[1, 2], replaced_value_int64=4>(ids)",
        "LinearRegressor<coefficients=[1.0, 0.0, 0.0, 0.0, 1.0, 1.0], targets=2, "
        'post_transform="SOFTMAX_ZERO">(whole)',
    ]
    body = "\n".join(f"y{i} = ai.onnx.ml.{node}" for i, node in enumerate(nodes))
    assert_as_onnxruntime(
        mpc, save(mpc, body, inputs, ", ".join(f"y{i}" for i in range(len(nodes)))), inputs, target
    )


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ('LinearClassifier<coefficients=[1.0], classlabels_strings=["a", "b"]>', "fit the model on numbers"),
        (
            'TreeEnsembleRegressor<nodes_modes=["BRANCH_LT", "BRANCH_LT"], nodes_treeids=[0, 0], '
            "nodes_nodeids=[0, 1], nodes_featureids=[0, 0], nodes_values=[0.0, 0.0], "
            "nodes_truenodeids=[1, 0], nodes_falsenodeids=[1, 0]>",
            "a tree has a cycle",
        ),
    ],
)
def test_refusals(mpc, node, message):
    path = save(mpc, f"y = ai.onnx.ml.{node}(x)", "float[2, 1] x")
    assert message in mpc.error(path, "--target", "host", "-o", "p.plan")
