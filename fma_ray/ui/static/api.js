// This module calls the gateway, and asks the user for a key when the gateway wants one.

import { $, show } from "./dom.js";

const STORAGE_KEY = `fma-key:${location.pathname}`;
const KEY_NEEDED_MESSAGE =
  "This page needs the admin key (FMA_ADMIN_KEY) or the local admin token. " +
  "The inference key (FMA_API_KEY) does not open it.";
const READ_TIMEOUT_MS = 10_000;
const CLOCK_TOLERANCE_MS = 3000;

let key = withStorage((storage) => storage.getItem(STORAGE_KEY)) ?? "";
let refusedRoute = null;
let clockOffsetMs = 0;

/** An error response from the gateway, as opposed to a failure to reach it. */
export class HttpError extends Error {
  constructor({ status, headers }, message) {
    super(message);
    this.headers = headers;
    this.needsKey = status === 401 || status === 403;
  }
}

/** Return the server's Unix time. Events carry that, and this machine's clock may be far off. */
export const now = () => (Date.now() + clockOffsetMs) / 1000;

/** GET one of the admin routes, and return its JSON. This also sets the clock for `now`. */
export async function read(name, query = {}) {
  const signal = AbortSignal.timeout(READ_TIMEOUT_MS);
  const response = await call(`fma/v1/${name}`, `?${new URLSearchParams(query)}`, { signal });
  // The Date header counts whole seconds, and may be one behind.
  const offsetMs = Date.parse(response.headers.get("date")) + 1000 - Date.now();
  if (Math.abs(offsetMs - clockOffsetMs) > CLOCK_TOLERANCE_MS) clockOffsetMs = offsetMs;
  return response.json();
}

/** POST `body` as JSON, and return the response. */
export function post(route, body, signal) {
  const headers = { "content-type": "application/json" };
  return call(route, "", { method: "POST", body: JSON.stringify(body), headers, signal });
}

/** Store the key that the user submits for this tab, and then call `callback`. */
export function onKeySubmitted(callback) {
  $("key-form").addEventListener("submit", (event) => {
    event.preventDefault();
    key = $("key").value.trim();
    withStorage((storage) => storage.setItem(STORAGE_KEY, key));
    $("key-form").reset();
    $("key-form").hidden = true;
    callback();
  });
}

async function call(route, query, { headers = {}, ...options }) {
  const sentKey = key;
  // A header holds bytes, so a key with non-ASCII characters is sent as UTF-8.
  const token = String.fromCharCode(...new TextEncoder().encode(sentKey));
  if (token) headers.authorization = `Bearer ${token}`;
  const response = await fetch(route + query, { ...options, headers, cache: "no-store" });
  if (response.ok) {
    if (route === refusedRoute) $("key-form").hidden = true;
    return response;
  }
  const { error } = await response.json().catch(() => ({}));
  const httpError = new HttpError(response, error?.message ?? `HTTP ${response.status}.`);
  // If the user has entered another key meanwhile, this error says nothing about that one.
  if (httpError.needsKey && sentKey === key) {
    refusedRoute = route;
    askForKey(!key && response.status === 401 ? KEY_NEEDED_MESSAGE : httpError.message);
  }
  throw httpError;
}

function askForKey(reason) {
  show($("key-reason"), reason);
  if (!$("key-form").hidden) return;
  $("key-form").hidden = false;
  $("key").focus();
}

/** Call `use` with the session storage, or return null if there is none. */
function withStorage(use) {
  try {
    return use(sessionStorage);
  } catch {
    return null; // The browser blocks storage, so the key lasts until the page is left.
  }
}
