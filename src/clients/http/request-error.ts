// Classifies failed requests, and extracts and redacts their error messages.

/**
 * - `configuration`: the URL, key or model is wrong, or the account has no credit, so every request would fail;
 * - `permanent`: this request cannot succeed;
 * - `rateLimited`: all requests must wait;
 * - `quota`: an exhausted quota, which some vendors report for lack of credit and others for a rate limit;
 * - `unreachable`: no connection was made;
 * - `transient`: a retry may succeed.
 */
export type RequestErrorKind = "configuration" | "permanent" | "rateLimited" | "quota" | "unreachable" | "transient";

export class RequestError extends Error {
  readonly kind: RequestErrorKind;
  /** The delay that the server requested. */
  readonly retryDelayMs?: number;
  override name = "RequestError";

  constructor(kind: RequestErrorKind, message: string, retryDelayMs?: number) {
    super(message);
    this.kind = kind;
    this.retryDelayMs = retryDelayMs;
  }
}

// Vendors use different status codes for these conditions, so the response body is matched.
const NO_CREDIT = /insufficient[_ ](quota|balance|credits)|credit balance is too low/i;
const RATE_LIMIT =
  /rate[-_ ]?limit|token-limit|throttl|allocated quota|per[- ](second|min)|\b[RT]P[MS]\b|(retry|try again) (in|after|later)/i;
const TOO_LARGE = /(is|prompt|input|request) too (long|large)/i;
const REJECTED_CONTENT =
  /context[_ ](length|size|window)|content[_ ](filter|policy|violates)|moderation|flagged|guardrail|invalid_prompt|data_?inspection_?failed/i;

export function classifyHttpError(status: number, body: string): RequestErrorKind {
  if (NO_CREDIT.test(body)) {
    // DashScope reports its limit on tokens per minute with the code of OpenAI's empty account, insufficient_quota.
    if (RATE_LIMIT.test(body)) return "rateLimited";
    return status === 429 || status >= 500 ? "quota" : "configuration";
  }
  if (TOO_LARGE.test(body)) return "permanent";
  if (status === 429) return "rateLimited";
  // "The moderation service is unavailable" is not about the request.
  if (status !== 503 && REJECTED_CONTENT.test(body)) return "permanent";
  if (status < 400 || [401, 402, 403, 404, 405, 407, 410, 501].includes(status)) return "configuration";
  return status >= 500 || [408, 409, 425].includes(status) ? "transient" : "permanent";
}

/** Returns the message of a JSON error body in any common format, or else `body` itself. */
export function extractErrorMessage(body: string): string {
  try {
    const parsed = [JSON.parse(body)].flat()[0];
    const reason = parsed.error?.message ?? parsed.error ?? parsed.message;
    if (typeof reason !== "string") return body;
    // OpenRouter's own message is "Provider returned error". The provider's body is in `raw`, as text or as JSON.
    const { raw, provider_name: provider } = parsed.error?.metadata ?? parsed.metadata ?? {};
    if (!raw) return reason;
    const providerReason = extractErrorMessage(typeof raw === "string" ? raw : JSON.stringify(raw));
    return `${reason}${provider ? ` (${provider})` : ""}: ${providerReason}`;
  } catch {
    return body;
  }
}

/**
 * Replaces `secrets` in `message`, removes control characters and truncates it. Secrets of up to 3 characters are
 * placeholders, and are kept.
 */
export function redactSecrets(message: string, secrets: readonly (string | undefined)[]): string {
  let redacted = message;
  for (const secret of secrets) if (secret && secret.length > 3) redacted = redacted.replaceAll(secret, "[key]");
  return redacted.replace(/[\s\p{Cc}]+/gu, " ").slice(0, 500);
}

const NO_CONNECTION = /REFUSED|NOTFOUND|UNREACH|EAI_AGAIN|EPROTO|CERT|SIGNATURE|SSL|PROXY/;

/** Classifies an error from node:http. */
export function classifyConnectionError({ code = "", message }: NodeJS.ErrnoException): RequestError {
  const reason = redactSecrets(message, []);
  return NO_CONNECTION.test(code)
    ? new RequestError("unreachable", `cannot connect (${reason || code})`)
    : new RequestError("transient", `the connection failed (${reason})`);
}
