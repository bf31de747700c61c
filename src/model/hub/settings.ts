// The HF_* variables, with the meanings and defaults that Python's huggingface_hub gives them.
import { join } from "node:path";
import { SettingError } from "../../util/errors.ts";
import { readOptionalText, resolveUserPath } from "../../util/files.ts";
import { isSameOrigin } from "../../util/origin.ts";

const { env } = process;
const DEFAULT_ENDPOINT = "https://huggingface.co";

function getHubHome(): string {
  return resolveUserPath(env.HF_HOME || join(env.XDG_CACHE_HOME || "~/.cache", "huggingface"));
}

export function getHubCacheDirectory(): string {
  return resolveUserPath(env.HF_HUB_CACHE || env.HUGGINGFACE_HUB_CACHE || join(getHubHome(), "hub"));
}

export function getHubEndpoint(): string {
  const endpoint = (env.HF_ENDPOINT || DEFAULT_ENDPOINT).replace(/\/+$/, "");
  if (/^https?:\/\/[^@]+$/i.test(endpoint) && URL.canParse(endpoint)) return endpoint;
  throw new SettingError("HF_ENDPOINT must be an http or https URL, without a user name or password");
}

export function isHubOffline(): boolean {
  return isEnabled(env.HF_HUB_OFFLINE || env.TRANSFORMERS_OFFLINE);
}

export function isHubMirror(): boolean {
  return !isSameOrigin(getHubEndpoint(), DEFAULT_ENDPOINT);
}

/**
 * HF_TOKEN, or else the text of HF_TOKEN_PATH. The token that `hf auth login` saved at the default path is for
 * huggingface.co, so a mirror does not receive it.
 */
export async function readHubToken(): Promise<string | undefined> {
  if (isEnabled(env.HF_HUB_DISABLE_IMPLICIT_TOKEN)) return undefined;
  const file = resolveUserPath(env.HF_TOKEN_PATH || join(getHubHome(), "token"));
  const environmentToken = (env.HF_TOKEN || env.HUGGING_FACE_HUB_TOKEN)?.trim();
  if (!environmentToken && !env.HF_TOKEN_PATH && isHubMirror()) return undefined;
  const token = environmentToken || (await readOptionalText(file))?.trim();
  // `fetch` would include a malformed header, and so the token, in its error message.
  if (token && /[^!-~]/.test(token)) {
    throw new SettingError(`${environmentToken ? "HF_TOKEN" : file}: a token is one word of ASCII characters`);
  }
  return token || undefined;
}

function isEnabled(value = ""): boolean {
  return /^(1|on|yes|true)$/i.test(value);
}
