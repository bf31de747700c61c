// Calls to the studio's server.
import { useEffect, useState } from "preact/hooks";
import { getErrorMessage } from "../../util/errors.ts";
import type { WriteEvent, WriteRequestBody } from "../protocol.ts";

const TOKEN_KEY = "dpwriter.token";
export const OFFLINE_MESSAGE = "The studio's server does not answer. Is `dpwriter studio` still running?";

/** Moves the token from the URL to localStorage, to keep it out of bookmarks. Returns whether the URL had one. */
export function storeTokenFromUrl(): boolean {
  const token = new URLSearchParams(location.hash.slice(1)).get("token");
  if (!token) return false;
  localStorage.setItem(TOKEN_KEY, token);
  history.replaceState(null, "", "#write");
  return true;
}

async function sendRequest(path: string, body?: object, signal?: AbortSignal): Promise<Response> {
  const response = await fetch(`/api/${path}`, {
    method: body ? "POST" : "GET",
    headers: { Authorization: `Bearer ${localStorage.getItem(TOKEN_KEY)}` },
    body: JSON.stringify(body),
    signal,
  }).catch(() => Promise.reject(new Error(OFFLINE_MESSAGE)));
  if (!response.ok) throw new Error((await response.json()).error);
  return response;
}

export async function fetchJson<T>(path: string, body?: object): Promise<T> {
  return (await sendRequest(path, body)).json();
}

export const getRunPath = (name: string): string => `runs/${encodeURIComponent(name)}`;

export async function* streamWriteEvents(
  requestBody: WriteRequestBody,
  signal: AbortSignal,
): AsyncGenerator<WriteEvent> {
  const { body } = await sendRequest("write", requestBody, signal);
  const reader = (body as NonNullable<Response["body"]>).pipeThrough(new TextDecoderStream()).getReader();
  let partialLine = "";
  for (let chunk = await reader.read(); !chunk.done; chunk = await reader.read()) {
    const lines = (partialLine + chunk.value).split("\n");
    partialLine = lines.pop() as string;
    for (const line of lines) yield JSON.parse(line);
  }
}

export interface FetchState<T> {
  value?: T;
  error?: string;
}

/** Calls `load` when `key` changes, and `pollIntervalMs` after each response. Keeps the last value while loading. */
export function useFetch<T>(load: () => Promise<T>, key: string, pollIntervalMs?: number): FetchState<T> {
  const [state, setState] = useState<FetchState<T>>({});
  useEffect(() => {
    let isCurrent = true;
    async function refresh(): Promise<void> {
      if (!isCurrent) return;
      await load().then(
        (value) => isCurrent && setState({ value }),
        (error) => isCurrent && setState(({ value }) => ({ value, error: getErrorMessage(error) })),
      );
      if (pollIntervalMs) setTimeout(refresh, pollIntervalMs);
    }
    refresh();
    return () => {
      isCurrent = false;
    };
  }, [key, pollIntervalMs]);
  return state;
}
