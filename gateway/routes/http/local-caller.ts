// A control route without a key trusts whoever is on this machine. These find requests that only seem to be from here.
import type { IncomingHttpHeaders, IncomingMessage } from 'node:http';
import { BlockList, isIPv6 } from 'node:net';

const loopback = new BlockList();
loopback.addSubnet('127.0.0.0', 8);
loopback.addAddress('::1', 'ipv6');

const proxyHeader = /^(?:via$|x-envoy-)|(?:^|-)forwarded(?:-|$)|-(?:real|client|connecting)-?ip$/;

export function isLoopback(host: string): boolean {
  return host === 'localhost' || loopback.check(host, isIPv6(host) ? 'ipv6' : 'ipv4');
}

/** What shows that a proxy has passed the request on, if anything does. */
export function signOfProxy({ headers, httpVersion }: IncomingMessage): string | undefined {
  const added = Object.keys(headers).find((name) => proxyHeader.test(name));
  if (added) return 'a header that proxies add';
  const host = URL.parse(`http://${headers.host}`)?.hostname.replace(/^\[|\]$/g, '') ?? '';
  // A client that is given the unspecified address, as TRL's is by default, reaches loopback.
  if (!isLoopback(host) && host !== '0.0.0.0' && host !== '::') return 'a Host that is not loopback';
  // A bare `proxy_pass` of nginx adds no header and names this address as the Host.
  return httpVersion === '1.0' ? 'the HTTP/1.0 of a proxy' : undefined;
}

/**
 * Any page can make a browser send a form or fetch an image here. No page of ours posts to a control route, so every
 * Origin is refused, which also stops a page that has pointed its own host name at this address.
 */
export function isFromWebPage(headers: IncomingHttpHeaders): boolean {
  const site = headers['sec-fetch-site'];
  return headers.origin !== undefined || site === 'cross-site' || site === 'same-site';
}
