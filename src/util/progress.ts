/** What a long job reports while it runs. */
export type ProgressEvent =
  | { type: "info" | "warning"; message: string }
  | {
      type: "progress";
      /** For example "Downloading model.safetensors" or "RL". */
      task: string;
      done: number;
      total: number;
      unit: "bytes" | "percent" | "steps" | "samples";
      /** The latest metrics, such as loss, quality and diversity. */
      metrics?: Record<string, number>;
    };

/** Taken by every long job. Aborting rejects its promise with the signal's reason. */
export interface JobOptions {
  signal?: AbortSignal;
  onProgress?: (event: ProgressEvent) => void;
}
