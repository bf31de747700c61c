// One model on the server. Its requests have consecutive sequence ids, and each is sent only after the server has
// acknowledged the previous one.
import { randomUUID } from "node:crypto";
import { z } from "zod";
import { raceWithAbort } from "../../util/abort.ts";
import { RemoteStateLostError } from "../../util/errors.ts";
import { type Connection, RequestRejectedError } from "./connection.ts";
import type { TinkerResponse } from "./transport.ts";
import { type Datum, decodePass, encodePass, type Pass, type PassResult } from "./wire.ts";

/** Upper bounds on encoded sizes. A token has an id, an int64 target and two floats; a datum adds its framing. */
const MAX_TOKEN_BYTES = 20;
const MAX_DATUM_OVERHEAD_BYTES = 160;

/** Expires an export whose deletion fails or is never sent. */
const EXPORT_TTL_SECONDS = 86_400;

/** For each route that stores weights: the segment before the name in a checkpoint's id, and extra request fields. */
const SAVE_ROUTES = {
  // No TTL: a run may be resumed at any time.
  save_weights: { type: "weights", fields: {} },
  save_weights_for_sampler: { type: "sampler_weights", fields: {} },
  save_weights_external: { type: "external_weights", fields: { ttl_seconds: EXPORT_TTL_SECONDS } },
};

export interface RemoteCheckpoint {
  name: string;
  /** `TYPE/NAME`, unique within a model. */
  id: string;
  /** Its tinker:// URI. */
  path: string;
}

const stepSchema = z.object({ metrics: z.record(z.string(), z.unknown()).nullish() });

export class RemoteModel {
  readonly connection: Connection;
  readonly id: string;
  /** 0 for full weights. */
  readonly rank: number;
  private lastSequenceId = 0;
  private previousSubmission: Promise<unknown> = Promise.resolve();

  constructor(connection: Connection, id: string, rank: number) {
    this.connection = connection;
    this.id = id;
    this.rank = rank;
  }

  /** On SkyRL, and only as a model's first request. */
  async load(path: string, optimizer: boolean, signal?: AbortSignal): Promise<void> {
    await this.sendJson("load_weights", { path, optimizer }, signal).catch((error) => {
      // SkyRL treats a resent request as a second load. The result of the first is unknown, so the model is abandoned.
      throw error instanceof RequestRejectedError && /not permitted/.test(error.message)
        ? new RemoteStateLostError(error.message)
        : error;
    });
  }

  /** Splits `pass` into requests within the server's limits, and submits each without awaiting earlier results. */
  async runPass(pass: Pass, signal?: AbortSignal): Promise<PassResult> {
    const { connection } = this;
    const requests = this.splitIntoChunks(pass.data).map(async (data) => {
      const body = (seqId: number): Uint8Array => encodePass(this.id, seqId, { ...pass, data });
      const response = await this.sendInOrder("forward_backward", body, signal);
      if (!pass.forwardOnly) return { logprobs: [], outputs: [] };
      const result = connection.decode(response, decodePass);
      if (data.some(({ tokens }, i) => result.logprobs[i]?.length !== tokens.length - 1)) {
        throw connection.createProtocolError("it did not return one log-probability for each token");
      }
      return result;
    });
    const results = await Promise.all(requests);
    return { logprobs: results.flatMap(({ logprobs }) => logprobs), outputs: results[0]?.outputs ?? [] };
  }

  /** Returns the gradient norm, if the server reports it. */
  async runOptimizerStep(adamParams: Record<string, number>): Promise<number | undefined> {
    const response = await this.sendJson("optim_step", { adam_params: adamParams });
    const { metrics } = this.connection.parseJson(response, stepSchema);
    const norm = Object.entries(metrics ?? {}).find(([name]) => /grad_(norm|l2)/.test(name));
    // JSON has no number for a norm that is not finite.
    return norm && (typeof norm[1] === "number" ? norm[1] : Number.NaN);
  }

  /** Stores the weights, with the optimizer's state or for export. */
  async save(route: keyof typeof SAVE_ROUTES): Promise<RemoteCheckpoint> {
    const { type, fields } = SAVE_ROUTES[route];
    const attemptedIds: string[] = [];
    const { name, response } = await this.retryOnConflict(async () => {
      const name = `dpwriter-${randomUUID()}`;
      attemptedIds.push(`${type}/${name}`);
      return { name, response: await this.sendJson(route, { path: name, ...fields }) };
    });
    // An attempt whose response was lost has stored a checkpoint too.
    for (const id of attemptedIds.slice(0, -1)) await this.deleteCheckpoint(id);
    return { name, id: `${type}/${name}`, ...this.connection.parseJson(response, z.object({ path: z.string() })) };
  }

  /** Publishes the current weights to the server's samplers. SkyRL stores a copy under `name`. */
  async publishWeights(): Promise<{ sessionId: string; name: string }> {
    return this.retryOnConflict(async () => {
      const samplerIndex = this.connection.allocateSequenceId("sampler");
      let name = "";
      const response = await this.sendInOrder("save_weights_for_sampler", (seqId) => {
        name = `ss${samplerIndex}_seq${seqId}`;
        return { model_id: this.id, seq_id: seqId, sampling_session_seq_id: samplerIndex };
      });
      const session = this.connection.parseJson(response, z.object({ sampling_session_id: z.string() }));
      return { sessionId: session.sampling_session_id, name };
    });
  }

  async deleteCheckpoint(checkpointId: string): Promise<void> {
    const path = `training_runs/${this.id}/checkpoints/${checkpointId}`;
    await this.connection.sendBestEffort({ path, method: "DELETE" });
  }

  /** The hosted service releases a model when its session finishes. */
  async unload(): Promise<void> {
    if (!this.connection.isHosted)
      await this.connection.sendBestEffort({ path: "unload_model", body: { model_id: this.id } });
  }

  private sendJson(path: string, fields: object, signal?: AbortSignal): Promise<TinkerResponse> {
    return this.sendInOrder(path, (seqId) => ({ model_id: this.id, seq_id: seqId, ...fields }), signal);
  }

  /** An abort cancels polling and unsent requests, but not a submission in progress, so sequence ids have no gaps. */
  private async sendInOrder(
    path: string,
    body: (seqId: number) => object,
    signal?: AbortSignal,
  ): Promise<TinkerResponse> {
    const submission = this.previousSubmission.then(() =>
      signal?.aborted ? undefined : this.connection.submit({ path, body: body(++this.lastSequenceId) }),
    );
    // If a request's delivery is unknown, all later requests fail too. A rejection proves delivery.
    this.previousSubmission = submission.catch((error) =>
      error instanceof RequestRejectedError ? undefined : Promise.reject(error),
    );
    this.previousSubmission.catch(() => {});
    const requestId = await (signal ? raceWithAbort(submission, signal) : submission);
    signal?.throwIfAborted();
    return this.connection.waitForResult(requestId as string, signal);
  }

  /** SkyRL answers a resent save with HTTP 409 instead of its future. Saving again under a new name is safe. */
  private async retryOnConflict<T>(save: () => Promise<T>): Promise<T> {
    for (let retryCount = 0; ; retryCount++) {
      try {
        return await save();
      } catch (error) {
        const isConflict = error instanceof RequestRejectedError && error.status === 409;
        if (!isConflict || retryCount === this.connection.settings.retries) throw error;
      }
    }
  }

  private splitIntoChunks(data: readonly Datum[]): Datum[][] {
    const { fwdbwd_max_chunk_len: maxDatumCount, fwdbwd_max_chunk_bytes_count: maxByteCount } = this.connection.limits;
    const chunks: Datum[][] = [];
    let byteCount = Number.POSITIVE_INFINITY;
    for (const datum of data) {
      const size = MAX_DATUM_OVERHEAD_BYTES + MAX_TOKEN_BYTES * datum.tokens.length;
      if (byteCount + size > maxByteCount || chunks[chunks.length - 1].length === maxDatumCount) {
        chunks.push([]);
        byteCount = 0;
      }
      chunks[chunks.length - 1].push(datum);
      byteCount += size;
    }
    return chunks;
  }
}
