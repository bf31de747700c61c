// The HTTP layer under the OpenAI-compatible and Tinker clients. It holds no credentials and follows no redirects, so
// a key is sent only to the URL that its caller names.
// It uses node:http because `fetch` fails after five minutes without response headers, whatever its timeout.
import http, { type AgentOptions, type IncomingHttpHeaders, type IncomingMessage } from "node:http";
import https from "node:https";
import { getProxyEnv } from "../../util/proxy.ts";
import { classifyConnectionError, RequestError } from "./request-error.ts";

export interface HttpRequest {
  method: string;
  headers: http.OutgoingHttpHeaders;
  body?: Uint8Array | string;
  signal?: AbortSignal;
}

/** Disposing of it closes the connection, unless the body was read to its end. */
export interface HttpResponse extends Disposable {
  status: number;
  headers: IncomingHttpHeaders;
  readBytes(maxByteCount?: number): AsyncIterable<Buffer>;
  readText(maxCharacterCount: number): AsyncIterable<string>;
}

export class HttpTransport {
  private readonly idleTimeoutSeconds: number;
  private readonly httpAgent: http.Agent;
  private readonly httpsAgent: https.Agent;

  constructor(idleTimeoutSeconds: number, poolOptions: Pick<AgentOptions, "timeout" | "maxFreeSockets">) {
    const options = { ...poolOptions, keepAlive: true, proxyEnv: getProxyEnv() };
    this.idleTimeoutSeconds = idleTimeoutSeconds;
    this.httpAgent = new http.Agent(options);
    this.httpsAgent = new https.Agent(options);
  }

  /** Resolves for any status. A network failure, here or while the body is read, is a `RequestError`. */
  async send(url: URL, { body, ...options }: HttpRequest): Promise<HttpResponse> {
    const { idleTimeoutSeconds } = this;
    const isHttps = url.protocol === "https:";
    const agent = isHttps ? this.httpsAgent : this.httpAgent;
    const request = (isHttps ? https : http).request(url, { ...options, agent, timeout: idleTimeoutSeconds * 1000 });
    let timeoutError: RequestError | undefined;
    request.on("timeout", () => {
      timeoutError = new RequestError(
        "transient",
        `the server sent no data for ${idleTimeoutSeconds} s (stallSeconds)`,
      );
      request.destroy();
    });

    function throwRequestError(error: unknown): never {
      throw error instanceof RequestError
        ? error
        : (timeoutError ?? classifyConnectionError(error as NodeJS.ErrnoException));
    }

    const response = await new Promise<IncomingMessage>((resolve, reject) => {
      request.on("response", resolve).on("error", reject).end(body);
    }).catch(throwRequestError);

    async function* readChunks<Chunk>(stream: IncomingMessage, maxLength: number, unit: string): AsyncIterable<Chunk> {
      let length = 0;
      try {
        for await (const chunk of stream) {
          length += chunk.length;
          if (length > maxLength) throw new RequestError("permanent", `the response exceeds ${maxLength} ${unit}`);
          yield chunk;
        }
      } catch (error) {
        throwRequestError(error);
      }
    }

    return {
      status: response.statusCode ?? 0,
      headers: response.headers,
      readBytes: (maxByteCount = Number.POSITIVE_INFINITY) => readChunks(response, maxByteCount, "bytes"),
      readText: (maxCharacterCount) => readChunks(response.setEncoding("utf8"), maxCharacterCount, "characters"),
      [Symbol.dispose]: () => request.destroy(),
    };
  }

  close(): void {
    this.httpAgent.destroy();
    this.httpsAgent.destroy();
  }
}
