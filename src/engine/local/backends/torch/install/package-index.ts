// Downloads wheels from a simple package index, in its HTML (PEP 503) or JSON (PEP 691) form.
import { createHash } from "node:crypto";
import { unescape as percentDecode } from "node:querystring";
import { z } from "zod";
import type { DownloadSource } from "../../../../../util/download.ts";
import { getErrorMessage, NotFoundError, ServerSetupError, SettingError } from "../../../../../util/errors.ts";
import { fetchWithProxy } from "../../../../../util/proxy.ts";
import { isTransientStatus, TransientError } from "../../../../../util/retry.ts";
import type { PinnedWheel } from "./pinned-build.ts";

export interface PackageIndex {
  /** Has no credentials and ends with a slash. Messages show only its origin, since a path may hold a token. */
  url: URL;
  /** The Authorization header for requests to the origin of `url`. */
  authorization?: string;
}

const DEFAULT_INDEX_URL = "https://pypi.org/simple/";
const ACCEPTED_TYPES =
  "application/vnd.pypi.simple.v1+json, application/vnd.pypi.simple.v1+html;q=0.2, text/html;q=0.1";
const projectPageSchema = z.object({ files: z.array(z.object({ url: z.string() })) });

/** The index that DPWRITER_PYPI_INDEX names, or PyPI. */
export function getPackageIndex(): PackageIndex {
  const url = URL.parse(process.env.DPWRITER_PYPI_INDEX || DEFAULT_INDEX_URL);
  // An unescaped "/", "?" or "#" in a password ends the authority early, so the user name would be used as the host.
  if (!url || !isHttpUrl(url) || url.search || url.hash || url.pathname.includes("@")) {
    throw new SettingError(
      `DPWRITER_PYPI_INDEX must be an http or https URL with no query or fragment, such as ${DEFAULT_INDEX_URL}. ` +
        'Percent-encode any "/", "?" or "#" in its credentials, and any "@" in its path.',
    );
  }
  if (!url.pathname.endsWith("/")) url.pathname += "/";
  if (!url.username && !url.password) return { url };
  const credentials = Buffer.from(percentDecode(`${url.username}:${url.password}`));
  return { url: removeCredentials(url), authorization: `Basic ${credentials.toString("base64")}` };
}

export function createWheelSource(index: PackageIndex, wheel: PinnedWheel): DownloadSource {
  return {
    description: `The download of ${wheel.filename} from ${index.url.origin}`,
    size: wheel.size,
    expectedDigest: wheel.sha256,
    createHash: () => createHash("sha256"),
    async fetchRange(start, signal) {
      // Resolved on every attempt, because a mirror's signed URLs expire.
      const url = await resolveWheelUrl(index, wheel, signal);
      const headers = { "accept-encoding": "identity", ...(start > 0 && { range: `bytes=${start}-` }) };
      return sendRequest(index, wheel, url, headers, signal);
    },
    createConnectionError: (cause) => createConnectionError(index.url, wheel, cause),
  };
}

/** The link targets of a project page, which may be relative. A malformed page has none. */
export function parseProjectLinks(page: string, contentType: string): string[] {
  if (!contentType.includes("json")) {
    const anchors = page.matchAll(/<a\s(?:[^<>]*?\s)?href\s*=\s*(?:"([^"]*)"|'([^']*)'|([^\s>]+))/gi);
    return Array.from(anchors, (match) => decodeHtmlEntities(match[1] ?? match[2] ?? match[3]));
  }
  try {
    return projectPageSchema.parse(JSON.parse(page)).files.map((file) => file.url);
  } catch {
    return [];
  }
}

function decodeHtmlEntities(text: string): string {
  return text.replace(/&(?:amp|#(x[0-9a-f]+|\d+));/gi, (_, code?: string) =>
    code ? String.fromCharCode(Number(`0${code}`)) : "&",
  );
}

async function resolveWheelUrl(index: PackageIndex, wheel: PinnedWheel, signal?: AbortSignal): Promise<URL> {
  const pageUrl = new URL(`${wheel.project}/`, index.url);
  const response = await sendRequest(index, wheel, pageUrl, { accept: ACCEPTED_TYPES }, signal);
  const page = await response.text().catch((error) => {
    throw createConnectionError(pageUrl, wheel, error);
  });
  for (const link of parseProjectLinks(page, response.headers.get("content-type") ?? "")) {
    const url = URL.parse(link, response.url);
    if (url && isHttpUrl(url) && percentDecode(url.pathname).endsWith(`/${wheel.filename}`)) {
      return removeCredentials(url);
    }
  }
  throw createNotFoundError(wheel, `the package index at ${index.url.origin} does not list this file`);
}

async function sendRequest(
  index: PackageIndex,
  wheel: PinnedWheel,
  url: URL,
  headers: Record<string, string>,
  signal?: AbortSignal,
): Promise<Response> {
  // `fetch` itself drops the header when a redirect leaves the origin.
  const authorization = url.origin === index.url.origin && index.authorization;
  const init = { signal, headers: { ...headers, ...(authorization && { authorization }) } };
  const response = await fetchWithProxy(url, init).catch((error) => {
    throw createConnectionError(url, wheel, error);
  });
  if (response.ok) return response;
  await response.body?.cancel();

  const { status } = response;
  const reason = `${new URL(response.url).origin} responded with HTTP ${status}`;
  if (status === 404 || status === 410) throw createNotFoundError(wheel, reason);
  const message = `Cannot download ${wheel.filename}: ${reason}`;
  if (status === 401 || status === 403) {
    throw new ServerSetupError(`${message}. Check the URL and the credentials in DPWRITER_PYPI_INDEX.`);
  }
  throw isTransientStatus(status) ? new TransientError(message, { response }) : new Error(message);
}

function createNotFoundError(wheel: PinnedWheel, reason: string): NotFoundError {
  return new NotFoundError(
    `Cannot download ${wheel.filename}: ${reason}. Set DPWRITER_PYPI_INDEX to a simple index that mirrors PyPI ` +
      "(its URL usually ends with /simple/), or DPWRITER_LIBTORCH to an existing libtorch.",
  );
}

/** `fetch` keeps the reason for a failure in the error's `cause`. */
function createConnectionError(url: URL, wheel: PinnedWheel, error: unknown): TransientError {
  const cause = (error as Error).cause as NodeJS.ErrnoException | undefined;
  const reason = cause?.message || cause?.code || getErrorMessage(error);
  return new TransientError(
    `Cannot download ${wheel.filename}: the connection to ${url.origin} failed (${reason}). Run again to resume, ` +
      "or set DPWRITER_PYPI_INDEX to a mirror or DPWRITER_LIBTORCH to an existing libtorch.",
  );
}

function isHttpUrl(url: URL): boolean {
  return url.protocol === "http:" || url.protocol === "https:";
}

function removeCredentials(url: URL): URL {
  return Object.assign(new URL(url), { username: "", password: "" });
}
