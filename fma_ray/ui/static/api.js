// This module calls the gateway, with the key that the user has given for this tab.

const STORAGE_KEY = `fma-key:${location.pathname}`;
// It is longer than the gateway waits for the controller, so that the gateway's error arrives.
const READ_TIMEOUT_MS = 12_000;

let key = withStorage((storage) => storage.getItem(STORAGE_KEY)) ?? "";

/**
 * An error response from the gateway. It `isTemporary` if it would have met any call at that time,
 * so that it means nothing once the page is connected again.
 */
export class HttpError extends Error {
  constructor({ status, headers }, { message, code }) {
    super(message ?? `The server answered HTTP ${status}.`);
    this.status = status;
    this.headers = headers;
    this.needsKey = status === 401 || status === 403;
    this.isTemporary = status === 401 || code === "unavailable";
  }
}

/** A failure to reach the gateway, or to read the whole of its response. */
export class NetworkError extends Error {
  constructor() {
    super("The server does not answer.");
    this.isTemporary = true;
  }
}

export const currentKey = () => key;

/** Send `newKey` with every call, until the tab is closed. An empty string sends none. */
export function setKey(newKey) {
  key = newKey;
  withStorage((storage) => storage.setItem(STORAGE_KEY, key));
}

/** GET a route, and return its JSON. Parameters whose values are empty are left out. */
export async function get(route, query = {}) {
  const given = Object.entries(query).filter(([, value]) => value !== "");
  const signal = AbortSignal.timeout(READ_TIMEOUT_MS);
  const response = await call(`${route}?${new URLSearchParams(given)}`, { signal });
  return response.json().catch(failToReach);
}

/** GET one of the admin routes. */
export const read = (name, query) => get(`fma/v1/${name}`, query);

/** POST `body`, which is a form or a JSON value, and return the response. */
export function post(route, body, { headers = {}, signal } = {}) {
  if (body instanceof FormData) return call(route, { method: "POST", body, headers, signal });
  const withType = { ...headers, "content-type": "application/json" };
  return call(route, { method: "POST", body: JSON.stringify(body), headers: withType, signal });
}

export function failToReach() {
  throw new NetworkError();
}

async function call(url, { headers = {}, ...options }) {
  // A header holds bytes, so a key with non-ASCII characters is sent as UTF-8.
  const token = String.fromCharCode(...new TextEncoder().encode(key));
  if (token) headers.authorization = `Bearer ${token}`;
  const response = await fetch(url, { ...options, headers, cache: "no-store" }).catch(failToReach);
  if (response.ok) return response;
  const { error } = await response.json().catch(() => ({}));
  // A reverse proxy in front of a server that is down answers so, with a page of its own.
  if (!error?.message && [502, 503, 504].includes(response.status)) failToReach();
  throw new HttpError(response, error ?? {});
}

/** Call `use` with the session storage, or return null if there is none. */
function withStorage(use) {
  try {
    return use(sessionStorage);
  } catch {
    return null; // The browser blocks storage, so the key lasts until the page is left.
  }
}
