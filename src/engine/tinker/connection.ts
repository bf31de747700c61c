// A session with a Tinker server: retried requests, the futures that they return, and heartbeats.
import { randomUUID } from "node:crypto";
import { setTimeout as sleep } from "node:timers/promises";
import { z } from "zod";
import { RetryingClient } from "../../clients/openai/client.ts";
import { RemoteStateLostError, ServerSetupError } from "../../util/errors.ts";
import type { JobOptions } from "../../util/progress.ts";
import { PROFILES, type ServerProfile } from "./profiles.ts";
import type { TinkerSettings } from "./settings.ts";
import { type TinkerRequest, type TinkerResponse, TinkerTransport } from "./transport.ts";
import { PROTOBUF_CONTENT_TYPE } from "./wire.ts";

const HEARTBEAT_INTERVAL_MS = 10_000;
/** The minimum interval between polls, for a server that reports a pending result immediately. */
const MIN_POLL_INTERVAL_MS = 100;
/** As in the SDK: a proxy in front of the hosted service can answer a valid poll with HTTP 400. */
const MAX_BAD_REQUEST_RETRIES = 3;
/** The delay between retries after HTTP 402, as a multiple of `backoffSeconds`. */
const BILLING_BACKOFF_FACTOR = 5;
/** SkyRL's error messages for a model, session or future that it lost in a restart. */
const LOST_STATE_PATTERN = /\b(model|session|future)\b[^:]{0,40} not (loaded|found)|unknown model_id/i;

const configSchema = z.object({
  pjwt_auth_enabled: z.boolean().default(false),
  fwdbwd_max_chunk_len: z.int().positive().default(1024),
  fwdbwd_max_chunk_bytes_count: z.int().positive().default(5_000_000),
  sample_max_concurrent_requests: z.int().positive().default(2000),
  sample_use_retrieve_futures: z.boolean().default(false),
  billing_exception_max_pause_duration_sec: z.number().default(3600),
});
const sessionSchema = z.object({
  session_id: z.string(),
  warning_message: z.string().nullish(),
  error_message: z.string().nullish(),
});
const futureSchema = z.object({ request_id: z.string() });
const pendingSchema = z.object({ type: z.string().nullish(), error: z.unknown().optional() }).catch({});

/** The server rejected a request, so a retry will not help. */
export class RequestRejectedError extends Error {
  readonly status: number;
  override name = "RequestRejectedError";

  constructor(status: number, message: string) {
    super(message);
    this.status = status;
  }
}

/** HTTP 410 from `retrieve_future`. A sample can be requested again; a training request leaves the weights unknown. */
export class ResultExpiredError extends RemoteStateLostError {}

export class Connection {
  readonly settings: TinkerSettings;
  private readonly job: JobOptions;
  sessionId = "";
  /** Set once a request has exhausted its retries or the server has lost state. New models need a new connection. */
  hasFailed = false;
  readonly isHosted: boolean;
  limits = configSchema.parse({});
  private readonly transport: TinkerTransport;
  private readonly client: RetryingClient;
  readonly profile: ServerProfile;
  private heartbeatTimer?: NodeJS.Timeout;
  private billingPauseDeadline = 0;
  private readonly nextSequenceIds = { model: 0, sampler: 0 };

  constructor(settings: TinkerSettings, job: JobOptions) {
    this.settings = settings;
    this.job = job;
    this.isHosted = settings.server === "hosted";
    this.profile = PROFILES[settings.server];
    // Callers bound their own requests, so that a training request never queues behind samples.
    const server = { ...settings, concurrency: Number.POSITIVE_INFINITY, extraBody: {} };
    this.transport = new TinkerTransport(server);
    this.client = new RetryingClient(server);
  }

  async open(): Promise<void> {
    const { signal, onProgress } = this.job;
    const sdk = { sdk_version: this.profile.sdkVersion };
    this.limits = await this.requestJson({ path: "client/config", body: sdk }, configSchema, signal).catch((error) => {
      throw error instanceof RequestRejectedError ? this.createProtocolError(error.message) : error;
    });
    if (this.limits.pjwt_auth_enabled) this.transport.useTokens();
    const body = { ...sdk, tags: ["dpwriter"], user_metadata: {} };
    const session = await this.requestJson({ path: "create_session", body }, sessionSchema, signal);
    if (session.error_message) throw new ServerSetupError(`${this.settings.url}: ${session.error_message}`);
    this.sessionId = session.session_id;

    // Heartbeats bypass the queue and the back-off. A failed one is not retried, since another follows.
    const heartbeat = { path: "session_heartbeat", body: { session_id: this.sessionId } };
    const sendHeartbeat = (): Promise<unknown> => this.transport.send(heartbeat).catch(() => {});
    this.heartbeatTimer = setInterval(sendHeartbeat, HEARTBEAT_INTERVAL_MS).unref();
    // SkyRL never frees the models of a session that has sent no heartbeat.
    void sendHeartbeat();
    if (session.warning_message) {
      onProgress?.({ type: "warning", message: `${this.settings.url}: ${session.warning_message}` });
    }
  }

  createProtocolError(detail: string): ServerSetupError {
    const { url, server } = this.settings;
    return new ServerSetupError(
      `${url} does not implement the Tinker protocol of SDK ${this.profile.sdkVersion}, which tinker.server=${server} requires (${detail})`,
    );
  }

  /** Returns the session's next sequence id for a model or a sampler. */
  allocateSequenceId(kind: "model" | "sampler"): number {
    return this.nextSequenceIds[kind]++;
  }

  /** Sends `request`, retrying under one idempotency key. */
  async send(request: TinkerRequest, signal?: AbortSignal): Promise<TinkerResponse> {
    const keyedRequest = { ...request, idempotencyKey: randomUUID() };
    const sendAttempt = async (): Promise<TinkerResponse> =>
      this.checkStatus(request, await this.sendWithBillingPause(keyedRequest, signal));
    return this.trackFailure(this.client.runOrThrow(sendAttempt, signal), signal);
  }

  async requestJson<T>(request: TinkerRequest, schema: z.ZodType<T>, signal?: AbortSignal): Promise<T> {
    return this.parseJson(await this.send(request, signal), schema);
  }

  /** Resolves with the id of a future, once the server has the request. */
  async submit(request: TinkerRequest, signal?: AbortSignal): Promise<string> {
    return (await this.requestJson(request, futureSchema, signal)).request_id;
  }

  async waitForResult(requestId: string, signal?: AbortSignal): Promise<TinkerResponse> {
    for (;;) {
      const pollTime = performance.now();
      const response = await this.send({ path: "retrieve_future", body: { request_id: requestId } }, signal);
      if (isProtobuf(response)) return response;
      const { type, error } =
        response.status === 408 ? { type: "try_again", error: null } : this.parseJson(response, pendingSchema);
      if (error) throw this.createResponseError("retrieve_future", response);
      if (type !== "try_again") return response;
      await sleep(Math.max(0, pollTime + MIN_POLL_INTERVAL_MS - performance.now()));
    }
  }

  parseJson<T>(response: TinkerResponse, schema: z.ZodType<T>): T {
    try {
      return schema.parse(JSON.parse(response.bytes.toString()));
    } catch {
      throw this.createProtocolError(`response: ${this.transport.readErrorMessage(response)}`);
    }
  }

  decode<T>(response: TinkerResponse, decode: (bytes: Uint8Array) => T): T {
    if (!isProtobuf(response)) throw this.createProtocolError("its results are not protobuf");
    return decode(response.bytes);
  }

  download(location: string, file: string): Promise<void> {
    return this.trackFailure(this.client.runOrThrow(() => this.transport.download(location, file)));
  }

  /** Sends `request` once, with a timeout, and never rejects: cleanup must not fail or delay a run that is stopping. */
  async sendBestEffort(request: TinkerRequest): Promise<TinkerResponse | undefined> {
    const timeout = new AbortController();
    const response = Promise.race([this.transport.send(request), sleep(HEARTBEAT_INTERVAL_MS, undefined, timeout)]);
    return response.catch(() => undefined).finally(() => timeout.abort());
  }

  async close(): Promise<void> {
    clearInterval(this.heartbeatTimer);
    await this.client.close();
    // The hosted service has no unload_model: finishing the session releases its models.
    if (this.isHosted && this.sessionId) {
      const outcome = this.hasFailed ? "errored" : "success";
      const reason = { type: this.job.signal?.aborted ? "interrupted" : outcome };
      await this.sendBestEffort({ path: `sessions/${this.sessionId}/finish`, body: { reason, detail: null } });
    }
    this.transport.close();
  }

  private async trackFailure<T>(result: Promise<T>, signal?: AbortSignal): Promise<T> {
    try {
      return await result;
    } catch (error) {
      if (!(error instanceof RequestRejectedError || error instanceof ResultExpiredError || signal?.aborted))
        this.hasFailed = true;
      throw error;
    }
  }

  /** Repeats `request` while it gets HTTP 402, for at most the server's pause duration or until an abort. */
  private async sendWithBillingPause(request: TinkerRequest, signal = this.job.signal): Promise<TinkerResponse> {
    const { url, backoffSeconds } = this.settings;
    const pauseSeconds = this.limits.billing_exception_max_pause_duration_sec;
    const deadline = performance.now() + pauseSeconds * 1000;
    for (;;) {
      const response = await this.sendWithBadRequestRetries(request);
      if (response.status !== 402 || performance.now() >= deadline || signal?.aborted) return response;
      // Concurrent requests share one warning.
      if (performance.now() >= this.billingPauseDeadline) {
        this.billingPauseDeadline = deadline;
        const message = `${url}: HTTP 402: ${this.transport.readErrorMessage(response)}. Retrying for up to ${pauseSeconds} s`;
        this.job.onProgress?.({ type: "warning", message });
      }
      await sleep(BILLING_BACKOFF_FACTOR * backoffSeconds * 1000, undefined, { signal }).catch(() => {});
    }
  }

  /** SkyRL reports a failed future with HTTP 400, so only the hosted service's polls are retried. */
  private async sendWithBadRequestRetries(request: TinkerRequest): Promise<TinkerResponse> {
    const maxRetries = this.isHosted && request.path === "retrieve_future" ? MAX_BAD_REQUEST_RETRIES : 0;
    for (let retryCount = 0; ; retryCount++) {
      const response = await this.transport.send(request);
      if (response.status !== 400 || retryCount === maxRetries) return response;
    }
  }

  private checkStatus({ path }: TinkerRequest, response: TinkerResponse): TinkerResponse {
    const { status } = response;
    if (status < 300 || (status === 302 && path.endsWith("/archive"))) return response;
    if (status === 408 && path === "retrieve_future") return response;
    // As in the SDK, a conflict on the hosted service is transient.
    if (status === 409 && this.isHosted) throw this.transport.createRequestError(path, response);
    throw [400, 404, 405, 409, 410, 413, 415, 422].includes(status)
      ? this.createResponseError(path, response)
      : this.transport.createRequestError(path, response);
  }

  private createResponseError(path: string, response: TinkerResponse): Error {
    const reason = this.transport.readErrorMessage(response);
    const isStateLost = response.status === 410 || LOST_STATE_PATTERN.test(reason);
    const message = `${this.settings.url}: ${path === "retrieve_future" ? "" : `${path}: `}${reason}`;
    if (response.status === 410 && path === "retrieve_future") return new ResultExpiredError(message);
    return isStateLost ? new RemoteStateLostError(message) : new RequestRejectedError(response.status, message);
  }
}

function isProtobuf({ headers }: TinkerResponse): boolean {
  return headers["content-type"]?.startsWith(PROTOBUF_CONTENT_TYPE) ?? false;
}
