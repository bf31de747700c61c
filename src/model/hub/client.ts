// The three requests made of the Hugging Face Hub: a revision's commit, a commit's files, and a file's bytes.
import { z } from "zod";
import { getErrorMessage, NotFoundError, ServerSetupError } from "../../util/errors.ts";
import { parseJson } from "../../util/files.ts";
import type { JobOptions } from "../../util/progress.ts";
import { fetchWithProxy } from "../../util/proxy.ts";
import { isTransientStatus, runWithRetries, TransientError } from "../../util/retry.ts";
import { getHubEndpoint, isHubMirror, isHubOffline, readHubToken } from "./settings.ts";

export interface HubRepo {
  type: "model" | "dataset";
  /** "owner/name". */
  id: string;
  /** A branch, tag or commit; "main" by default. */
  revision?: string;
}

/** The hub's CDN rejects a single request for a larger file, but serves it in ranges. */
const MAX_SINGLE_REQUEST_BYTES = 50e9;
const RANGE_BYTES = 2 ** 26;

// Hashes and paths become file names in the cache, so they are validated against path traversal.
export const sha1Schema = z.string().regex(/^[0-9a-f]{40}$/, "not a git hash");
export const pathSchema = z
  .string()
  .refine((path) => path.split(/[/\\]/).every((part) => !["", ".", ".."].includes(part)), "not a relative path");

/** A file as huggingface_hub's cache records it. Large files have the `lfs_` fields. */
export const entrySchema = z.object({
  size: z.int().nonnegative(),
  blob_id: sha1Schema,
  lfs_sha256: z.hash("sha256").optional(),
  lfs_size: z.int().optional(),
  xet_hash: z.string().optional(),
});

export type HubEntry = z.infer<typeof entrySchema>;

const pageSchema = z.array(
  z.object({
    type: z.string(),
    path: pathSchema,
    size: entrySchema.shape.size.default(0),
    oid: sha1Schema,
    lfs: z.object({ oid: z.string().regex(/^([0-9a-f]{64}|\*+)$/), size: z.int() }).nullish(),
    xetHash: z.string().nullish(),
  }),
);

export async function fetchCommit(repo: Required<HubRepo>, signal?: AbortSignal): Promise<string> {
  const response = await sendRequest(repo, `${getApiPath(repo)}/revision/${encodeURIComponent(repo.revision)}`, signal);
  return (await readJsonResponse(response, z.object({ sha: sha1Schema }), repo)).sha;
}

export async function fetchTree(repo: HubRepo, commit: string, options: JobOptions): Promise<Map<string, HubEntry>> {
  const tree = new Map<string, HubEntry>();
  for (let query: string | undefined = "?recursive=true&expand=false"; query;) {
    const pageUrlPath: string = `${getApiPath(repo)}/tree/${commit}${query}`;
    const { headers, entries } = await runWithRetries(async () => {
      const response = await sendRequest(repo, pageUrlPath, options.signal);
      return { headers: response.headers, entries: await readJsonResponse(response, pageSchema, repo) };
    }, options);
    for (const { type, path, size, oid, lfs, xetHash } of entries) {
      // A gated repository lists its files without authentication, with asterisks for the hashes.
      if (lfs?.oid.startsWith("*")) throw createGatedError(repo);
      if (type !== "file") continue;
      tree.set(path, { size, blob_id: oid, lfs_sha256: lfs?.oid, lfs_size: lfs?.size, xet_hash: xetHash ?? undefined });
    }
    // Only the query of the next page's URL is used: a mirror may name another host, which must not get the token.
    query = headers.get("link")?.match(/(\?[^>]*)>;\s*rel="next"/)?.[1];
  }
  return tree;
}

/** A range of the file that begins at byte `start` (status 206), or all of it from a server that ignores ranges. */
export function fetchFile(
  repo: HubRepo,
  file: { commit: string; path: string; size: number; start: number },
  signal?: AbortSignal,
): Promise<Response> {
  const path = file.path.split("/").map(encodeURIComponent).join("/");
  const lastByte = file.size > MAX_SINGLE_REQUEST_BYTES ? Math.min(file.start + RANGE_BYTES, file.size) - 1 : "";
  const range = `bytes=${file.start}-${lastByte}`;
  const headers = { "accept-encoding": "identity", ...(range !== "bytes=0-" && { range }) };
  return sendRequest(repo, `${getPagePath(repo)}/resolve/${file.commit}/${path}`, signal, headers);
}

/** Wraps a failure of `fetch` or of reading a response. Both put the reason in `error.cause`. */
export function createConnectionError(repo: HubRepo, error: unknown): TransientError {
  const cause = (error as Error).cause as NodeJS.ErrnoException | undefined;
  const reason = cause?.message || cause?.code || getErrorMessage(error);
  return new TransientError(`${repo.id}: the connection to ${getHubEndpoint()} failed (${reason})`, { cause: error });
}

function getApiPath({ type, id }: HubRepo): string {
  return `/api/${type}s/${id}`;
}

function getPagePath({ type, id }: HubRepo): string {
  return type === "dataset" ? `/datasets/${id}` : `/${id}`;
}

async function sendRequest(repo: HubRepo, path: string, signal?: AbortSignal, headers: object = {}): Promise<Response> {
  const url = getHubEndpoint() + path;
  const token = await readHubToken();
  if (isHubOffline()) throw new NotFoundError(`${repo.id}: not in the cache, and HF_HUB_OFFLINE forbids downloading`);
  // `fetch` drops the authorization header when a redirect leaves the origin, as those of large files do.
  const init = { signal, headers: { ...headers, ...(token && { authorization: `Bearer ${token}` }) } };
  const response = await fetchWithProxy(url, init).catch((error) => {
    throw createConnectionError(repo, error);
  });
  if (response.ok) return response;
  await response.body?.cancel();
  throw createResponseError(repo, response);
}

async function readJsonResponse<T>(response: Response, schema: z.ZodType<T>, repo: HubRepo): Promise<T> {
  const text = await response.text().catch((error) => {
    throw createConnectionError(repo, error);
  });
  return parseJson(text, schema, `${repo.id}: the reply of ${getHubEndpoint()}`);
}

function getSignInHint(): string {
  return isHubMirror() ? "set HF_TOKEN to a token for this HF_ENDPOINT" : 'set HF_TOKEN or run "hf auth login"';
}

function createResponseError(repo: HubRepo, response: Response): Error {
  const { status, headers } = response;
  const code = headers.get("x-error-code");
  const endpoint = getHubEndpoint();
  if (code === "GatedRepo") return createGatedError(repo);
  if (code === "RevisionNotFound") return new NotFoundError(`${repo.id}: there is no revision "${repo.revision}"`);
  if (headers.get("x-error-message")?.startsWith("Invalid credentials")) {
    return new ServerSetupError(`${repo.id}: ${endpoint} rejected the access token; ${getSignInHint()}`);
  }
  // Without a token, a missing repository and a private one both return 401.
  if (status === 401 || (status === 404 && code !== "EntryNotFound")) {
    const problem = repo.type === "model" ? "no such directory here, and no such model" : "no such data set";
    return new NotFoundError(`${repo.id}: ${problem} on ${endpoint}. If it is private, ${getSignInHint()}`);
  }
  if (status === 403)
    return new ServerSetupError(
      `${repo.id}: ${endpoint} refused access (HTTP 403). If it is private, ${getSignInHint()}`,
    );
  const message = `${repo.id}: ${endpoint} answered with HTTP ${status}`;
  return isTransientStatus(status) ? new TransientError(message, { response }) : new Error(message);
}

function createGatedError(repo: HubRepo): ServerSetupError {
  return new ServerSetupError(
    `${repo.id} is gated: ask for access at ${getHubEndpoint()}${getPagePath(repo)}, then ${getSignInHint()}`,
  );
}
