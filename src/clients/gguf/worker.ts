// The worker process that runs a GGUF model. It exits when its IPC channel closes.

import { getErrorMessage, InputError } from "../../util/errors.ts";
import { STOP_DECODING } from "../types.ts";
import { type CompleteFunction, loadGguf } from "./llama.ts";
import type { GgufInfo, GgufResult, WorkerRequest, WorkerResponse } from "./protocol.ts";

const activeRequests = new Map<number, { controller: AbortController; isStopped: boolean }>();
let complete: CompleteFunction;

function sendResponse(response: WorkerResponse): void {
  if (process.connected) process.send?.(response);
}

async function handleRequest(
  workerRequest: Exclude<WorkerRequest, { type: "abort" | "stop" }>,
): Promise<GgufResult | GgufInfo> {
  const { id } = workerRequest;
  if (workerRequest.type === "load") {
    const model = await loadGguf(workerRequest.settings);
    complete = model.complete;
    return { prefillsThink: model.prefillsThink };
  }
  const state = { controller: new AbortController(), isStopped: false };
  activeRequests.set(id, state);
  const onText = (text: string): unknown =>
    state.isStopped ? STOP_DECODING : sendResponse({ id, type: "text", text });
  return complete(workerRequest.request, state.controller.signal, onText).finally(() => activeRequests.delete(id));
}

process.on("message", (workerRequest: WorkerRequest) => {
  const { id } = workerRequest;
  const state = activeRequests.get(id);
  if (workerRequest.type === "load" || workerRequest.type === "complete") {
    handleRequest(workerRequest).then(
      (result) => sendResponse({ id, type: "done", result }),
      (error) => {
        const code = error instanceof InputError ? error.code : undefined;
        sendResponse({ id, type: "failed", message: getErrorMessage(error), code });
      },
    );
  } else if (workerRequest.type === "abort") state?.controller.abort();
  else if (state) state.isStopped = true;
});
process.on("disconnect", () => process.kill(process.pid, "SIGKILL"));
// Ctrl-C signals the whole process group, and only the parent handles it.
process.on("SIGINT", () => {});
