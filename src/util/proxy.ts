// HTTP_PROXY, HTTPS_PROXY and NO_PROXY for every request, through Node's built-in proxy support.
import { type ProxyEnv, setGlobalProxyFromEnv } from "node:http";
import { SettingError } from "./errors.ts";

/** A proxy cannot reach this machine's loopback servers, and must not receive their keys. */
const LOOPBACK_HOSTS = ["localhost", "127.0.0.1", "127.0.0.0-127.255.255.255", "0.0.0.0", "::1", "[::1]"];

/** The `proxyEnv` option of an `http.Agent` or `https.Agent`. */
export function getProxyEnv(): ProxyEnv {
  const excludedHosts = (process.env.no_proxy || process.env.NO_PROXY || "").match(/[^\s,]+/g) ?? [];
  // A host also excludes its subdomains, as in curl and `fetch`. node:http does that only with a leading dot.
  const patterns = [...excludedHosts, ...LOOPBACK_HOSTS].flatMap((host) => [host, `.${host}`]);
  return { http_proxy: getProxyUrl("http_proxy"), https_proxy: getProxyUrl("https_proxy"), no_proxy: patterns.join() };
}

function getProxyUrl(variable: string): string | undefined {
  const value = (process.env[variable] || process.env[variable.toUpperCase()])?.trim();
  if (!value) return undefined;
  const url = URL.parse(value.includes("://") ? value : `http://${value}`);
  // The value is not quoted, because it may hold a password.
  if (!url) throw new SettingError(`${variable.toUpperCase()} must be a URL, such as http://proxy.example.com:3128`);
  return url.href;
}

/** `fetch` through the environment's proxy, if there is one. The calling program's own requests are unaffected. */
export function fetchWithProxy(url: string | URL, init?: RequestInit): Promise<Response> {
  // Node exports no proxy dispatcher to pass to `fetch`, which reads the global one before it returns.
  const restoreGlobalProxy = setGlobalProxyFromEnv(getProxyEnv());
  try {
    return fetch(url, init);
  } finally {
    restoreGlobalProxy();
  }
}
