// Selects the parts of the recipe that each training stage records, and that a resume must not change.
import { existsSync } from "node:fs";
import { isAbsolute } from "node:path";
import type { PolicySpec } from "../engine/types.ts";
import { identifyScorer } from "../registry/weights-identity.ts";
import { getRunPaths, type RunRecord } from "../run/directory.ts";
import type { ScoringContext } from "../train/choose-method.ts";
import type { StageDefinition, StageHooks } from "../train/context.ts";
import type { Config } from "./config/schema.ts";
import { storeConfig } from "./config/store.ts";
import { computeFileDigests } from "./file-digests.ts";
import { assertResumeCompatible } from "./resume-settings.ts";

export function createStageHooks(
  config: Config,
  record: RunRecord,
  spec: PolicySpec,
  { registry, userFunctions }: ScoringContext,
): StageHooks {
  const { seed, engine, format, tuning, local, limits, quality, embedder, equivalence } = config;
  const { signal, onProgress } = registry.options;
  const paths = getRunPaths(config.output);

  /** The keys are stored in stage.json. */
  async function getResumeSettings({ name, settings, stepCount, dataDigest, start }: StageDefinition): Promise<object> {
    // Data paths and checkpoint settings may change. With a constant learning rate, so may the number of steps.
    const ignoredKeys = ["data", "prompts", "saveEvery", "keepCheckpoints", "epochs", "validation"];
    const entries = Object.entries(settings).filter(([key]) => !ignoredKeys.includes(key));
    const hasFixedLength = settings.schedule !== "constant" || settings.warmup > 0;
    const functions = (["method", "selector", "quality"] as const).filter((key) => userFunctions[key]).join(", ");
    return {
      model: record.pinned,
      // A hub id is pinned to a commit, but a directory's files can change.
      "digest of the base model": isAbsolute(spec.name) ? await computeFileDigests(spec.directory, signal) : undefined,
      "digest of the starting checkpoint": start && (await computeFileDigests(start.directory, signal)),
      ...{ seed, engine, format, tuning },
      local: { precision: local.precision, quantize: local.quantize },
      [name]: { ...Object.fromEntries(entries), steps: hasFixedLength ? stepCount : undefined },
      ...(name === "sft"
        ? { "digest of the data": dataDigest }
        : {
            "digest of the prompts": dataDigest,
            limits,
            quality,
            embedder,
            equivalence,
            functions: functions || undefined,
          }),
    };
  }

  return {
    async onStageOpen(stage, isResuming) {
      await assertResumeCompatible(paths[`${stage.name}Settings`], config, await getResumeSettings(stage), isResuming);
    },
    async onTrainingStart(name, isResuming) {
      if (name === "rl") {
        // The calibration and the best reward are valid for one scorer's weights. Release 0.1.0 did not record them.
        const weightsId = userFunctions.quality ? "" : await identifyScorer(registry, quality, { localOnly: true });
        const settings = { "digest of the scorer's weights": weightsId };
        const isRecorded = isResuming && existsSync(paths.scorerSettings);
        await assertResumeCompatible(paths.scorerSettings, config, settings, isRecorded);
      }
      await storeConfig(config, { onProgress });
    },
    onValidationOpen(promptsDigest, isResuming) {
      // Validation rewards are comparable only under the same prompts and sampling settings.
      const overrides = { prompts: undefined, every: undefined, "digest of the prompts": promptsDigest };
      const settings = { rl: { validation: { ...config.rl?.validation, ...overrides } } };
      return assertResumeCompatible(paths.validationSettings, config, settings, isResuming);
    },
  };
}
