// Runs a GGUF model in a worker process, because node-llama-cpp's ggml libraries have the same names as the local
// engine's, and a failed assertion in either would terminate both.
import { fork } from "node:child_process";
import { addAbortListener } from "node:events";
import { mapFailFast } from "../../util/abort.ts";
import type { Closable } from "../../util/disposable.ts";
import { createInputError } from "../../util/errors.ts";
import { resolveEntryPoint } from "../../util/package.ts";
import type { Completion, TextModel, TextRequest } from "../text-model.ts";
import { STOP_DECODING } from "../types.ts";
import type { GgufInfo, GgufResult, GgufSettings, WorkerRequest, WorkerResponse } from "./protocol.ts";

export async function openGguf(
  settings: GgufSettings,
  signal?: AbortSignal,
): Promise<{ complete: TextModel } & GgufInfo & Closable> {
  const child = fork(resolveEntryPoint(import.meta.dirname, "worker"), {
    execArgv: [],
    stdio: ["ignore", "ignore", "inherit", "ipc"],
  });
  const listeners = new Map<number, (response: WorkerResponse) => void>();
  let nextId = 0;
  let exitMessage: string | undefined;
  child.on("message", (response: WorkerResponse) => listeners.get(response.id)?.(response));
  const exitPromise = new Promise<void>((resolve) => {
    function handleExit(cause: unknown): void {
      exitMessage = `${settings.path}: llama.cpp's process has exited (${cause})`;
      for (const [id, listener] of listeners) listener({ id, type: "failed", message: exitMessage });
      resolve();
    }
    child.on("error", handleExit).on("exit", (code, signalName) => handleExit(signalName ?? `exit code ${code}`));
  });

  function sendIfConnected(request: WorkerRequest): void {
    if (child.connected) child.send(request);
  }

  async function callWorker<T>(
    request: WorkerRequest,
    signal?: AbortSignal,
    onText?: (text: string) => void,
  ): Promise<T> {
    signal?.throwIfAborted();
    if (exitMessage) throw new Error(exitMessage);
    const { id } = request;
    const { promise, resolve, reject } = Promise.withResolvers<T>();
    function cancel(reason: unknown): void {
      sendIfConnected({ id, type: "abort" });
      reject(reason);
    }
    using _abortListener = signal && addAbortListener(signal, () => cancel(signal.reason));
    listeners.set(id, (response) => {
      try {
        if (response.type === "text") onText?.(response.text);
        else if (response.type === "done") resolve(response.result as T);
        else if (response.code === undefined) reject(new Error(response.message));
        else reject(createInputError(response.code, response.message));
      } catch (error) {
        cancel(error);
      }
    });
    child.send(request);
    return await promise.finally(() => listeners.delete(id));
  }

  function completeRequest(
    { seeds, onText, onCount, ...rest }: TextRequest,
    signal: AbortSignal,
  ): Promise<Completion[]> {
    async function completeSeed(seed: number, signal: AbortSignal, index: number): Promise<Completion> {
      const id = nextId++;
      const request = { ...rest, seed, isStreaming: Boolean(onText) };
      let stoppedText: string | undefined;
      function reportText(text: string): void {
        if (stoppedText !== undefined || onText?.(index, text) !== STOP_DECODING) return;
        stoppedText = text;
        sendIfConnected({ id, type: "stop" });
      }
      const result = await callWorker<GgufResult>({ id, type: "complete", request }, signal, reportText);
      onCount?.(result);
      // How many tokens the worker samples before the stop arrives depends on timing, so they are dropped.
      return stoppedText === undefined ? result : { text: stoppedText, stop: "stop" };
    }
    return mapFailFast(seeds, completeSeed, signal);
  }

  function close(): Promise<void> {
    child.kill("SIGKILL");
    return exitPromise;
  }

  const info = await callWorker<GgufInfo>({ id: nextId++, type: "load", settings }, signal).catch(async (error) => {
    await close();
    throw error;
  });
  return { ...info, complete: (requests, signal) => mapFailFast(requests, completeRequest, signal), close };
}
