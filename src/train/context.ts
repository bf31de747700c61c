// The dependencies that the pipeline passes to the training stages.
import type { Engine, PolicySpec } from "../engine/types.ts";
import type { Checkpoint, CheckpointMetadata } from "../model/checkpoint/metadata.ts";
import type { RunPaths, StageName } from "../run/directory.ts";
import type { DataContext } from "./datasets.ts";
import type { RlConfig, SftConfig } from "./settings.ts";

export interface TrainingContext extends DataContext {
  paths: RunPaths;
  seed: number;
  engine: Engine;
  /** Shared by every policy and sampler of the run. */
  spec: PolicySpec;
  /** Shared by every checkpoint of the run. */
  metadata: Omit<CheckpointMetadata, "step">;
  hooks: StageHooks;
}

export interface StageDefinition {
  name: StageName;
  settings: SftConfig | RlConfig;
  stepCount: number;
  dataDigest: string;
  /** The weights before step 1. Default: the base model's. */
  start?: Checkpoint;
}

/** Each hook records settings if `isResuming` is false, and otherwise throws if they differ from the recorded ones. */
export interface StageHooks {
  /** Called for every stage, including a finished one. */
  onStageOpen(stage: StageDefinition, isResuming: boolean): Promise<void>;
  /** Called before the weights load, if the stage has steps left. */
  onTrainingStart(name: StageName, isResuming: boolean): Promise<void>;
  onValidationOpen(promptsDigest: string, isResuming: boolean): Promise<void>;
}
