// Access control: the server accepts only same-origin requests, and API calls need this launch's token.
import { hash, timingSafeEqual } from "node:crypto";
import type { MiddlewareHandler } from "hono";
import { secureHeaders } from "hono/secure-headers";

const SELF = ["'self'"];
const NONE = ["'none'"];

/** Forbids cross-origin resources, and framing by other pages. */
export const securityHeaders: MiddlewareHandler = secureHeaders({
  strictTransportSecurity: false,
  contentSecurityPolicy: {
    defaultSrc: SELF,
    objectSrc: NONE,
    baseUri: NONE,
    formAction: NONE,
    frameAncestors: NONE,
  },
});

/** Checks Host as well as Origin, against DNS rebinding. Accepts any port, because an SSH tunnel can change it. */
export const requireSameOrigin: MiddlewareHandler = async (c, next) => {
  const { host = "", origin = `http://${host}` } = c.req.header();
  if (/^(127\.0\.0\.1|localhost)(:\d+)?$/.test(host) && origin === `http://${host}`) return next();
  return c.json({ error: "The studio answers only its own page, at 127.0.0.1 or localhost" }, 403);
};

export function requireToken(token: string): MiddlewareHandler {
  const computeDigest = (text: string): Buffer => hash("sha256", text, "buffer");
  const expected = computeDigest(`Bearer ${token}`);
  return async (c, next) => {
    c.header("Cache-Control", "no-store");
    if (timingSafeEqual(computeDigest(c.req.header("authorization") ?? ""), expected)) return next();
    return c.json({ error: "Open the link that `dpwriter studio` printed. It is a new one at each launch." }, 401);
  };
}
