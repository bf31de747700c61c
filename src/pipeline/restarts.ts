import { findCheckpoint } from "../model/checkpoint/metadata.ts";
import { RemoteStateLostError } from "../util/errors.ts";
import type { JobOptions } from "../util/progress.ts";

/** Restarts without a new checkpoint. Reaching it suggests that the step itself crashes the server. */
const MAX_RESTART_COUNT = 3;

/** Calls `runStages` again, which resumes from the last checkpoint, whenever a server has lost the weights. */
export async function retryOnServerRestart<T>(
  runDirectory: string,
  { onProgress }: JobOptions,
  runStages: () => Promise<T>,
): Promise<T> {
  const restartCounts = new Map<string | undefined, number>();
  for (;;) {
    try {
      return await runStages();
    } catch (thrown) {
      // `saveCheckpoint` wraps the error.
      const error = [thrown, (thrown as Error | undefined)?.cause].find(
        (value) => value instanceof RemoteStateLostError,
      );
      if (!error) throw thrown;
      const checkpoint = (await findCheckpoint(runDirectory))?.directory;
      restartCounts.set(checkpoint, (restartCounts.get(checkpoint) ?? 0) + 1);
      if (restartCounts.get(checkpoint) === MAX_RESTART_COUNT) throw thrown;
      onProgress?.({ type: "warning", message: `${error.message}. Going on from ${checkpoint ?? "the start"}` });
    }
  }
}
