import { BerthError } from "./errors.js";

const UNIX_SCHEME = "unix://";

/** Where a server listens. */
export interface Address {
  url: string;
  /** The place as `node:http` wants it. */
  target: { socketPath: string } | { hostname: string; port: string };
  /** What comes before `/v1`, for a server behind a reverse proxy. */
  basePath: string;
  isSecure: boolean;
  /** Whether it is on this machine. */
  isLocal: boolean;
}

export function parseAddress(url: string): Address {
  if (url.startsWith(`${UNIX_SCHEME}/`)) {
    return { url, target: { socketPath: url.slice(UNIX_SCHEME.length) }, basePath: "", isSecure: false, isLocal: true };
  }
  if (!/^https?:\/\//.test(url) || !URL.canParse(url)) {
    throw new BerthError({
      code: "invalid_setting",
      cause: `${JSON.stringify(url)} is not the URL of a server`,
      remedy: "give http://HOST:PORT, https://HOST:PORT or unix:///PATH",
    });
  }
  const parts = new URL(url);
  const hostname = parts.hostname.replace(/^\[(.*)\]$/, "$1");
  return {
    url: parts.origin,
    target: { hostname, port: parts.port },
    basePath: parts.pathname.replace(/\/+$/, "").replace(/\/v1$/, ""),
    isSecure: parts.protocol === "https:",
    isLocal: hostname === "localhost" || hostname === "::1" || /^127(\.\d+){3}$/.test(hostname),
  };
}
