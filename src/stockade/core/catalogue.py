"""Every method by id, imported on demand, and the `id:option=value,...` syntax that names one."""

import dataclasses
import difflib
import hashlib
import importlib
import inspect
import typing
from contextlib import suppress
from types import NoneType, UnionType
from typing import Any, Literal

from stockade.core.errors import InputError, first_line, require
from stockade.core.numbers import parse_number
from stockade.core.user_code import load_attribute

# id: (role, module and class under `stockade`)
CATALOGUE = {
    "adaptive": ("audit", "auditing.adaptive.Adaptive"),
    "autoattack": ("audit", "auditing.autoattack.AutoAttack"),
    "fgsm": ("attack", "attacks.pgd.Fgsm"),
    "bim": ("attack", "attacks.pgd.Bim"),
    "mi-fgsm": ("attack", "attacks.pgd.MiFgsm"),
    "pgd": ("attack", "attacks.pgd.Pgd"),
    "apgd": ("attack", "attacks.apgd.Apgd"),
    "square": ("attack", "attacks.square.Square"),
    "fab": ("attack", "attacks.fab.Fab"),
    "deepfool": ("attack", "attacks.deepfool.DeepFool"),
    "carlini-wagner": ("attack", "attacks.carlini_wagner.CarliniWagner"),
    "l-bfgs": ("attack", "attacks.lbfgs.LBfgs"),
    "jsma": ("attack", "attacks.jsma.Jsma"),
    "one-pixel": ("attack", "attacks.one_pixel.OnePixel"),
    "logit-matching": ("attack", "attacks.against_detectors.LogitMatching"),
    "boundary-bisection": ("attack", "attacks.against_detectors.BoundaryBisection"),
    "bpda": ("attack-addon", "attacks.addons.Bpda"),
    "eot": ("attack-addon", "attacks.addons.Eot"),
    "cam": ("report-addon", "auditing.cam.Cam"),
    "auto-at": ("objective", "training.objectives.default.AutoAt"),
    "standard": ("objective", "training.objectives.one_step.Standard"),
    "fgsm-at": ("objective", "training.objectives.one_step.FgsmAt"),
    "kurakin-at": ("objective", "training.objectives.one_step.KurakinAt"),
    "fast-at": ("objective", "training.objectives.one_step.FastAt"),
    "n-fgsm": ("objective", "training.objectives.one_step.NFgsm"),
    "pgd-at": ("objective", "training.objectives.many_steps.PgdAt"),
    "alp": ("objective", "training.objectives.many_steps.Alp"),
    "trades": ("objective", "training.objectives.many_steps.Trades"),
    "mart": ("objective", "training.objectives.many_steps.Mart"),
    "curriculum-at": ("objective", "training.objectives.paced.CurriculumAt"),
    "dart": ("objective", "training.objectives.paced.Dart"),
    "fat": ("objective", "training.objectives.paced.Fat"),
    "gairat": ("objective", "training.objectives.paced.Gairat"),
    "mma": ("objective", "training.objectives.mma.Mma"),
    "adt": ("objective", "training.objectives.adt.Adt"),
    "llr": ("objective", "training.objectives.llr.Llr"),
    "ibp": ("objective", "training.objectives.ibp.Ibp"),
    "free-at": ("objective", "training.objectives.recycling.FreeAt"),
    "yopo": ("objective", "training.objectives.recycling.Yopo"),
    "atta": ("objective", "training.objectives.recycling.Atta"),
    "ensemble-at": ("objective", "training.objectives.ensembles.EnsembleAt"),
    "dverge": ("objective", "training.objectives.ensembles.Dverge"),
    "knowledge-distillation": ("objective", "training.objectives.logit_distillation.KnowledgeDistillation"),
    "defensive-distillation": ("objective", "training.objectives.logit_distillation.DefensiveDistillation"),
    "ard": ("objective", "training.objectives.logit_distillation.Ard"),
    "rslad": ("objective", "training.objectives.logit_distillation.Rslad"),
    "iad": ("objective", "training.objectives.logit_distillation.Iad"),
    "pooled-feature-distillation": ("objective", "training.objectives.feature_distillation.PooledFeatureDistillation"),
    "feature-map-distillation": ("objective", "training.objectives.feature_distillation.FeatureMapDistillation"),
    "frequency-distillation": ("objective", "training.objectives.feature_distillation.FrequencyDistillation"),
    "trimmed-loss": ("objective", "training.objectives.sifting.TrimmedLoss"),
    "abl": ("objective", "training.objectives.sifting.Abl"),
    "epic": ("objective", "training.objectives.sifting.Epic"),
    "dpa": ("objective", "training.objectives.dpa.Dpa"),
    "dp-sgd": ("private-objective", "privacy.dp_sgd.DpSgd"),
    "output-perturbation": ("private-objective", "privacy.convex.OutputPerturbation"),
    "objective-perturbation": ("private-objective", "privacy.convex.ObjectivePerturbation"),
    "convex-dp-sgd": ("private-objective", "privacy.convex.ConvexDpSgd"),
    "group-norm": ("model-edit", "privacy.norms.GroupNorm"),
    "class-mask": ("training-addon", "training.objectives.feature_distillation.ClassMask"),
    "self-training": ("training-addon", "training.addons.extra_data.SelfTraining"),
    "generated-data": ("training-addon", "training.addons.extra_data.GeneratedData"),
    "cutout": ("training-addon", "training.addons.mixing.Cutout"),
    "cutmix": ("training-addon", "training.addons.mixing.CutMix"),
    "mixup": ("training-addon", "training.addons.mixing.Mixup"),
    "label-smoothing": ("training-addon", "training.addons.mixing.LabelSmoothing"),
    "gaussian-noise": ("training-addon", "training.addons.mixing.GaussianNoise"),
    "weight-averaging": ("training-addon", "training.addons.weights.WeightAveraging"),
    "awp": ("training-addon", "training.addons.weights.Awp"),
    "early-stopping": ("training-addon", "training.validation.EarlyStopping"),
    "lipschitz-penalty": ("training-addon", "training.addons.penalties.LipschitzPenalty"),
    "contractive": ("training-addon", "training.addons.penalties.Contractive"),
    "parseval": ("training-addon", "training.addons.parseval.Parseval"),
    "feature-denoising": ("model-edit", "training.edits.denoising.FeatureDenoising"),
    "smooth-at": ("model-edit", "training.edits.smooth.SmoothAt"),
    "cas": ("model-edit", "training.edits.suppression.Cas"),
    "jpeg": ("purifier", "guards.jpeg.Jpeg"),
    "bit-depth": ("purifier", "guards.filters.BitDepth"),
    "median-smoothing": ("purifier", "guards.filters.MedianSmoothing"),
    "non-local-means": ("purifier", "guards.filters.NonLocalMeans"),
    "wavelet-denoise": ("purifier", "guards.filters.WaveletDenoise"),
    "thermometer": ("purifier", "guards.model_changes.Thermometer"),
    "pixel-deflection": ("purifier", "guards.map_guided.PixelDeflection"),
    "random-resize-pad": ("purifier", "guards.random_transforms.RandomResizePad"),
    "crop-rescale": ("purifier", "guards.random_transforms.CropRescale"),
    "tv-minimisation": ("purifier", "guards.random_transforms.TvMinimisation"),
    "random-ensemble": ("purifier", "guards.model_changes.RandomEnsemble"),
    "stochastic-activation-pruning": ("purifier", "guards.model_changes.StochasticActivationPruning"),
    "hgd": ("purifier", "guards.denoisers.Hgd"),
    "comdefend": ("purifier", "guards.denoisers.ComDefend"),
    "magnet-reformer": ("purifier", "guards.denoisers.MagnetReformer"),
    "ape-gan": ("purifier", "guards.gans.ApeGan"),
    "defense-gan": ("purifier", "guards.gans.DefenseGan"),
    "pixel-defend": ("purifier", "guards.pixel_defend.PixelDefend"),
    "ciidefence": ("purifier", "guards.map_guided.CiiDefence"),
    "randomized-smoothing": ("purifier", "guards.smoothing.RandomizedSmoothing"),
    "patch-guard": ("purifier", "guards.patch_guard.PatchGuard"),
    "extra-class": ("detector", "guards.model_changes.ExtraClass"),
    "binary-detector": ("detector", "guards.learned_detectors.BinaryDetector"),
    "cascade": ("detector", "guards.learned_detectors.Cascade"),
    "openmax": ("detector", "guards.distances.OpenMax"),
    "mmd": ("detector", "guards.mmd.Mmd"),
    "kde": ("detector", "guards.distances.Kde"),
    "lid": ("detector", "guards.layered.Lid"),
    "multi-lid": ("detector", "guards.layered.MultiLid"),
    "mahalanobis": ("detector", "guards.layered.Mahalanobis"),
    "dropout-uncertainty": ("detector", "guards.inconsistency.DropoutUncertainty"),
    "feature-squeezing": ("detector", "guards.inconsistency.FeatureSqueezing"),
    "transform-inconsistency": ("detector", "guards.inconsistency.TransformInconsistency"),
    "style-inconsistency": ("detector", "guards.inconsistency.StyleInconsistency"),
    "log-odds": ("detector", "guards.noise_tests.LogOdds"),
    "two-criteria": ("detector", "guards.noise_tests.TwoCriteria"),
    "magnet": ("detector", "guards.inconsistency.Magnet"),
    "strip": ("detector", "guards.trigger_tests.Strip"),
    "scale-up": ("detector", "guards.trigger_tests.ScaleUp"),
    "cognitive-distillation": ("detector", "guards.trigger_tests.CognitiveDistillation"),
    "prada": ("monitor", "extraction.monitors.Prada"),
    "extraction-warning": ("monitor", "extraction.monitors.ExtractionWarning"),
    "dawn": ("extraction-defence", "extraction.dawn.Dawn"),
    "auto-steal": ("extraction", "extraction.transfer.AutoSteal"),
    "transfer-extraction": ("extraction", "extraction.transfer.TransferExtraction"),
    "apmsa": ("extraction-defence", "extraction.apmsa.Apmsa"),
    "top-k": ("extraction-defence", "extraction.coarsening.TopK"),
    "rounding": ("extraction-defence", "extraction.coarsening.Rounding"),
    "reverse-sigmoid": ("extraction-defence", "extraction.coarsening.ReverseSigmoid"),
    "prediction-poisoning": ("extraction-defence", "extraction.misinformation.PredictionPoisoning"),
    "adaptive-misinformation": ("extraction-defence", "extraction.misinformation.AdaptiveMisinformation"),
    "bodame": ("extraction-defence", "extraction.stand_ins.Bodame"),
    "fuzzy-output": ("extraction-defence", "extraction.stand_ins.FuzzyOutput"),
    "badnets": ("backdoor", "backdoors.planting.BadNets"),
    "blend": ("backdoor", "backdoors.planting.Blend"),
    "sig": ("backdoor", "backdoors.planting.Sig"),
    "wanet": ("backdoor", "backdoors.planting.WaNet"),
    "clean-label": ("backdoor", "backdoors.planting.CleanLabel"),
    "label-flip": ("poison", "backdoors.poisons.LabelFlip"),
    "feature-collision": ("poison", "backdoors.poisons.FeatureCollision"),
    "gradient-matching": ("poison", "backdoors.poisons.GradientMatching"),
    "auto-scan": ("scanner", "backdoors.scanners.default.AutoScan"),
    "neural-cleanse": ("scanner", "backdoors.scanners.cleanse.NeuralCleanse"),
    "tabor": ("scanner", "backdoors.scanners.cleanse.Tabor"),
    "pixel-backdoor": ("scanner", "backdoors.scanners.cleanse.PixelBackdoor"),
    "k-arm": ("scanner", "backdoors.scanners.k_arm.KArm"),
    "dl-tnd": ("scanner", "backdoors.scanners.tnd.DlTnd"),
    "df-tnd": ("scanner", "backdoors.scanners.tnd.DfTnd"),
    "deep-inspect": ("scanner", "backdoors.scanners.data_free.DeepInspect"),
    "mm-bd": ("scanner", "backdoors.scanners.data_free.MmBd"),
    "mntd": ("scanner", "backdoors.scanners.mntd.Mntd"),
    "auto-repair": ("repair", "backdoors.repairs.default.AutoRepair"),
    "fine-tuning": ("repair", "backdoors.repairs.retraining.FineTuning"),
    "trigger-unlearning": ("repair", "backdoors.repairs.retraining.TriggerUnlearning"),
    "ft-sam": ("repair", "backdoors.repairs.retraining.FtSam"),
    "nad": ("repair", "backdoors.repairs.retraining.Nad"),
    "mcr": ("repair", "backdoors.repairs.retraining.Mcr"),
    "i-bau": ("repair", "backdoors.repairs.i_bau.IBau"),
    "fine-pruning": ("repair", "backdoors.repairs.pruning.FinePruning"),
    "anp": ("repair", "backdoors.repairs.pruning.Anp"),
    "rnp": ("repair", "backdoors.repairs.pruning.Rnp"),
    "clp": ("repair", "backdoors.repairs.pruning.Clp"),
    "auto-screen": ("screener", "backdoors.screening.default.AutoScreen"),
    "spectral-signature": ("screener", "backdoors.screening.by_class.SpectralSignature"),
    "activation-clustering": ("screener", "backdoors.screening.by_class.ActivationClustering"),
    "spectre": ("screener", "backdoors.screening.by_class.Spectre"),
    "encoder": ("encoder-edit", "backdoors.encoders.adapter.Encoder"),
    "simclr": ("encoder-objective", "backdoors.encoders.simclr.SimClr"),
    "linear-probe": ("encoder-objective", "backdoors.encoders.probing.LinearProbe"),
    "bad-encoder": ("encoder-backdoor", "backdoors.encoders.bad_encoder.BadEncoder"),
    "encoder-scan": ("encoder-scanner", "backdoors.encoders.scanners.EncoderScan"),
    "decree": ("encoder-scanner", "backdoors.encoders.scanners.Decree"),
    "encoder-repair": ("encoder-repair", "backdoors.encoders.repairs.EncoderRepair"),
    "encoder-distillation": ("encoder-repair", "backdoors.encoders.repairs.EncoderDistillation"),
    "loss-membership": ("leak-test", "privacy.membership.LossMembership"),
    "lira": ("leak-test", "privacy.membership.Lira"),
    "canary-audit": ("leak-test", "privacy.canaries.CanaryAudit"),
    "auto-mark": ("watermark", "ownership.default.AutoMark"),
    "uchida": ("watermark", "ownership.bits.Uchida"),
    "deepsigns": ("watermark", "ownership.bits.DeepSigns"),
    "trigger-set": ("watermark", "ownership.triggers.TriggerSet"),
    "frontier-stitching": ("watermark", "ownership.triggers.FrontierStitching"),
    "ewe": ("watermark", "ownership.ewe.Ewe"),
    "output-watermark": ("picture-watermark", "ownership.outputs.OutputWatermark"),
    "ipguard": ("fingerprint", "ownership.fingerprints.IpGuard"),
    "conferrable": ("fingerprint", "ownership.fingerprints.Conferrable"),
    "deep-judge": ("fingerprint", "ownership.deep_judge.DeepJudge"),
    "removal-fine-tune": ("removal", "ownership.removals.FineTune"),
    "removal-prune": ("removal", "ownership.removals.Prune"),
    "removal-quantise": ("removal", "ownership.removals.Quantise"),
    "removal-distil": ("removal", "ownership.removals.Distil"),
    "overwrite": ("removal", "ownership.removals.Overwrite"),
    "auto-aggregate": ("aggregator", "federated.default.AutoAggregate"),
    "fedavg": ("aggregator", "federated.averages.FedAvg"),
    "norm-clipping": ("aggregator", "federated.averages.NormClipping"),
    "krum": ("aggregator", "federated.averages.Krum"),
    "coordinate-median": ("aggregator", "federated.averages.CoordinateMedian"),
    "trimmed-mean": ("aggregator", "federated.averages.TrimmedMean"),
    "foolsgold": ("aggregator", "federated.histories.FoolsGold"),
    "auror": ("aggregator", "federated.histories.Auror"),
    "spectral-anomaly": ("aggregator", "federated.anomaly.SpectralAnomaly"),
    "baffle": ("round-gate", "federated.baffle.Baffle"),
    "sybil-backdoor": ("client-attack", "federated.attacks.SybilBackdoor"),
    "model-replacement": ("client-attack", "federated.attacks.ModelReplacement"),
}

# role: how its methods are named, in the order of the reference
GIVEN_AS = {
    "audit": "audit --method",
    "attack": "attack --method",
    "attack-addon": "attack --with",
    "report-addon": "audit --with, attack --with",
    "objective": "train --method",
    "training-addon": "train --with",
    "model-edit": "train --with",
    "purifier": "guard --method",
    "detector": "guard --method",
    "scanner": "scan --method",
    "repair": "repair --method",
    "screener": "screen --method",
    "backdoor": "plant --method",
    "poison": "plant --method",
    "encoder-edit": "scan --encoder, repair --encoder",
    "encoder-objective": "train --method",
    "encoder-scanner": "scan --method",
    "encoder-repair": "repair --method",
    "encoder-backdoor": "plant --method",
    "private-objective": "train --method",
    "leak-test": "leak --method",
    "aggregator": "federate --method",
    "round-gate": "federate --with",
    "client-attack": "federate --attack",
    "extraction": "steal --method",
    "extraction-defence": "guard --method",
    "monitor": "guard --method",
    "watermark": "mark --method, train --with",
    "fingerprint": "mark --method, train --with",
    "picture-watermark": "",  # in Python only
    "removal": "verify --after",
}


def ids(role: str | None = None) -> list[str]:
    """Those of one role, of several written as "this or that", or of all."""
    return [name for name, (its_role, _) in CATALOGUE.items() if role is None or its_role in role.split(" or ")]


def method_class(name: str) -> type:
    module, _, attribute = CATALOGUE[name][1].rpartition(".")
    return getattr(importlib.import_module(f"stockade.{module}"), attribute)


def resolve[Role](method: object, role: str, protocol: type[Role]) -> Role:
    """The method that text such as `pgd:steps=40` or `mine.py:Mine:k=2` names. An object is only checked."""
    made = _from_text(method, role) if isinstance(method, str) else method
    if isinstance(made, type) or not isinstance(made, protocol):
        verbs = ", ".join(name for name in vars(protocol) if not name.startswith("_"))
        raise InputError(f"{method!r} is no {role}. Give an id, or an object that has: {verbs}.")
    return made


def options_of(method: object) -> dict[str, Any]:
    if not dataclasses.is_dataclass(method):
        return {}
    return {field.name: getattr(method, field.name, None) for field in dataclasses.fields(method)}


def id_of(method: object) -> str:
    """The catalogue id, or the class name of a user's own method."""
    place = f"{type(method).__module__}.{type(method).__name__}"
    return next((name for name, (_, path) in CATALOGUE.items() if place == f"stockade.{path}"), type(method).__name__)


def spell(method: object) -> str:
    """The text that names this method again, with every option that is set."""
    options = ",".join(f"{key}={value}" for key, value in options_of(method).items() if value is not None)
    return f"{id_of(method)}:{options}" if options else id_of(method)


def fingerprint(method: object) -> str:
    """As `spell`, and for a user's own method it changes whenever their code or their object's settings do."""
    if id_of(method) in CATALOGUE:
        return spell(method)
    code = []
    # A class from a notebook has no file, but its functions still have their source.
    for part in (inspect.getmodule(type(method)), *filter(inspect.isfunction, vars(type(method)).values())):
        with suppress(OSError, TypeError):
            code.append(inspect.getsource(part))  # type: ignore[arg-type]
    return f"{id_of(method)} {hashlib.sha256(repr((code, _settings(method))).encode()).hexdigest()[:12]}"


def _settings(value: Any, depth: int = 6) -> object:
    """The numbers and text inside an object, without anything that changes from process to process."""
    if isinstance(value, int | float | str | bytes | None):
        return value
    if hasattr(value, "tolist"):  # a tensor or an array
        return hashlib.sha256(repr(value.tolist()).encode()).hexdigest()
    if not depth or inspect.isroutine(value) or inspect.ismodule(value) or isinstance(value, type):
        return getattr(value, "__name__", None)
    if isinstance(value, list | tuple):
        return [_settings(item, depth - 1) for item in value]
    parts = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    return type(value).__name__, [(str(name), _settings(item, depth - 1)) for name, item in parts.items()]


def _from_text(text: str, role: str) -> object:
    file, is_file, rest = text.rpartition(".py:")
    name, _, written = (part.strip() for part in rest.partition(":"))
    kind = load_attribute(f"{file}.py", name) if is_file else _listed(name.lower(), role)
    require(isinstance(kind, type), f"{name} in {file}.py must be a class.")

    parameters = inspect.signature(kind).parameters
    hints = typing.get_type_hints(kind if dataclasses.is_dataclass(kind) else kind.__init__)  # type: ignore[misc]
    options: dict[str, object] = {}
    for pair in filter(None, written.split(",")):
        key, equals, value = (part.strip() for part in pair.partition("="))
        key = key.replace("-", "_")
        require(equals, f"{name}: write {pair!r} as option=value.")
        require(key in parameters, f"{name} has no option {key!r}. It has: {', '.join(parameters) or 'none'}.")
        require(key not in options, f"{name}: {key} is given twice. Keep one.")
        options[key] = _convert(value, hints.get(key, type(parameters[key].default)), f"{name}: {key}")
    try:
        return kind(**options)
    except TypeError as error:
        raise InputError(f"{name} could not be made: {first_line(error)}.") from error


def _listed(name: str, role: str) -> type:
    if name in ids(role):
        return method_class(name)
    if name in CATALOGUE:
        its_role = CATALOGUE[name][0]
        usual = GIVEN_AS[its_role].partition(",")[0]
        flag = next((flag for flag in ("--with", "--attack", "--after") if flag in usual), "--method")
        problem = f"{name} has the role {its_role}, not {role}, and is given as {flag} {name}."
    else:
        guesses = difflib.get_close_matches(name, ids(role), n=1)
        problem = f"There is no {role} called {name!r}." + (f" Did you mean {guesses[0]}?" if guesses else "")
    raise InputError(f"{problem} Choose from: {', '.join(ids(role))}.")


def _convert(text: str, hint: Any, option: str) -> object:
    if typing.get_origin(hint) in (typing.Union, UnionType):
        if text.lower() == "none" and NoneType in typing.get_args(hint):
            return None
        hint = typing.get_args(hint)[0]
    if hint is bool or typing.get_origin(hint) is Literal:
        choices = {str(choice).lower(): choice for choice in typing.get_args(hint) or (True, False)}
        require(text.lower() in choices, f"{option} must be one of {', '.join(choices)}, not {text!r}.")
        return choices[text.lower()]
    if hint is str:
        return text
    try:
        number = parse_number(text)
    except InputError as error:
        if hint in (int, float):
            raise InputError(f"{option}: {error}") from None
        return text
    require(hint is not int or number.is_integer(), f"{option} must be a whole number, not {text}.")
    return int(number) if hint is not float and number.is_integer() else number
