// Authenticated requests to a Tinker server. This is the engine's only file that reads the API key.
import { createWriteStream } from "node:fs";
import type { IncomingHttpHeaders } from "node:http";
import { pipeline } from "node:stream/promises";
import { z } from "zod";
import {
  classifyHttpError,
  extractErrorMessage,
  RequestError,
  redactSecrets,
} from "../../clients/http/request-error.ts";
import { HttpTransport } from "../../clients/http/transport.ts";
import { readApiKey } from "../../clients/openai/http.ts";
import type { ServerSettings } from "../../clients/openai/settings.ts";
import { isTransientStatus, parseRetryDelay } from "../../util/retry.ts";
import { PROTOBUF_CONTENT_TYPE } from "./wire.ts";

export interface TinkerRequest {
  /** Relative to /api/v1. */
  path: string;
  /** Protobuf or JSON. */
  body?: Uint8Array | object;
  method?: "GET" | "POST" | "DELETE";
  /** The same for every attempt. */
  idempotencyKey?: string;
}

export interface TinkerResponse {
  status: number;
  headers: IncomingHttpHeaders;
  bytes: Buffer;
}

/** Bounds the memory that an endless response can use. */
const MAX_RESPONSE_BYTES = 2 ** 28;
const MAX_REDIRECTS = 5;
const claimsSchema = z.object({ exp: z.number(), iat: z.number() });

export class TinkerTransport {
  private readonly baseUrl: string;
  private readonly key?: string;
  private readonly http: HttpTransport;
  private token?: { jwt: string; renewAt: number };
  private pendingRenewal?: Promise<void>;

  constructor(settings: ServerSettings) {
    // Idle sockets are pooled, since a step opens a thousand at once.
    this.http = new HttpTransport(settings.stallSeconds, { maxFreeSockets: 4096, timeout: 30_000 });
    this.baseUrl = `${settings.url.replace(/(\/api\/v1)?\/*$/, "")}/api/v1/`;
    this.key = readApiKey(settings);
  }

  /** Makes later requests send a short-lived token in place of the key. */
  useTokens(): void {
    this.token = { jwt: "", renewAt: 0 };
  }

  /** Resolves for any status. A network failure is a `RequestError`. */
  async send(request: TinkerRequest): Promise<TinkerResponse> {
    const credential = await this.getCredential();
    const response = await this.sendWithCredential(request, credential);
    const isTokenRevoked =
      response.status === 401 && response.headers["www-authenticate"]?.includes('error="invalid_token"');
    if (!this.token || !isTokenRevoked) return response;
    // A concurrent request may already have replaced the token.
    if (this.token.jwt === credential) this.token.renewAt = 0;
    return this.sendWithCredential(request, await this.getCredential());
  }

  /** Follows redirects. The key is sent only to the server's own origin. */
  async download(location: string, file: string): Promise<void> {
    let url = URL.parse(location, this.baseUrl);
    for (let redirectCount = 0; redirectCount <= MAX_REDIRECTS; redirectCount++) {
      // Messages omit the URL, whose signature is a credential.
      if (!url || !["http:", "https:"].includes(url.protocol))
        throw new RequestError("permanent", "the weights' download URL is not HTTP(S)");
      const credential = url.origin === new URL(this.baseUrl).origin ? await this.getCredential() : undefined;
      const headers = credential ? { "x-api-key": credential } : {};
      using response = await this.http.send(url, { method: "GET", headers });
      const { status } = response;
      if (status === 200) return await pipeline(response.readBytes(), createWriteStream(file));
      if (status < 300 || status >= 400 || !response.headers.location) {
        const kind = isTransientStatus(status) ? "transient" : "permanent";
        throw new RequestError(kind, `HTTP ${status} from the weights' download URL`);
      }
      url = URL.parse(response.headers.location, url.href);
    }
    throw new RequestError("permanent", `the weights' download was redirected more than ${MAX_REDIRECTS} times`);
  }

  /** Returns the response's error message, with the key and the token redacted. */
  readErrorMessage({ bytes }: TinkerResponse): string {
    const body = bytes.toString();
    const message = /^\{"detail":"(.*)"\}$/s.exec(body)?.[1] ?? extractErrorMessage(body);
    return redactSecrets(message, [this.key, this.token?.jwt]);
  }

  createRequestError(path: string, response: TinkerResponse): RequestError {
    const hint =
      response.status === 401 && !this.key ? " (no key was sent: name its variable in tinker.apiKeyEnv)" : "";
    const message = `HTTP ${response.status} from ${path}: ${this.readErrorMessage(response)}${hint}`;
    return new RequestError(classifyHttpError(response.status, ""), message, parseRetryDelay(response.headers));
  }

  close(): void {
    this.http.close();
  }

  private async getCredential(): Promise<string | undefined> {
    if (this.token && Date.now() >= this.token.renewAt) {
      this.pendingRenewal ??= this.renewToken().finally(() => {
        this.pendingRenewal = undefined;
      });
      await this.pendingRenewal;
    }
    return this.token?.jwt ?? this.key;
  }

  private async renewToken(): Promise<void> {
    const response = await this.sendWithCredential({ path: "auth/token", body: {} }, this.key);
    if (response.status !== 200) throw this.createRequestError("auth/token", response);
    try {
      const { jwt } = JSON.parse(response.bytes.toString());
      const { exp, iat } = claimsSchema.parse(JSON.parse(Buffer.from(jwt.split(".")[1], "base64url").toString()));
      this.token = { jwt, renewAt: Date.now() + ((exp - iat) / 2) * 1000 };
    } catch {
      throw new RequestError("configuration", "auth/token returned no JWT with exp and iat claims");
    }
  }

  private async sendWithCredential(
    { path, body, method = "POST", idempotencyKey }: TinkerRequest,
    credential?: string,
  ): Promise<TinkerResponse> {
    const isBinary = body instanceof Uint8Array;
    const headers = {
      "content-type": isBinary ? PROTOBUF_CONTENT_TYPE : "application/json",
      accept: path === "retrieve_future" ? `${PROTOBUF_CONTENT_TYPE}, application/json` : "application/json",
      ...(credential && { "x-api-key": credential }),
      ...(idempotencyKey && { "x-idempotency-key": idempotencyKey }),
    };
    const payload = isBinary ? body : body && JSON.stringify(body);
    using response = await this.http.send(new URL(this.baseUrl + path), { method, headers, body: payload });
    const chunks = await Array.fromAsync(response.readBytes(MAX_RESPONSE_BYTES));
    return { status: response.status, headers: response.headers, bytes: Buffer.concat(chunks) };
  }
}
