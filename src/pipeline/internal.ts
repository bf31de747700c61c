// Internals that the command line and the studio may use in addition to the public API. The package does not export these.

export { selectAnswers } from "../method/answers.ts";
export { computeTrainingDiversity } from "../metrics/lexical.ts";
export { findCheckpoint } from "../model/checkpoint/metadata.ts";
export { isRunLocked } from "../run/directory.ts";
export { getRolloutPath, readRollouts } from "../run/rollout-log.ts";
export { DEFAULT_EMBEDDER, DEFAULT_EQUIVALENCE } from "../scoring/settings.ts";
export { METHODS } from "../train/settings.ts";
export { deviceSchema } from "../util/device.ts";
export { DEFAULT_WRITER } from "../write/settings.ts";
export { identifyWriter } from "../write/writer-identity.ts";
export { findRepeats } from "./compare/report/repeats.ts";
export { listRecipes } from "./config/load.ts";
export { chooseDataOutput } from "./data-output.ts";
