/** Chromium, for tests of the page. */
import { chromium } from 'playwright-core';
import { findProgram } from './programs.js';

/** `problems` gathers script errors and the console, and `origins` where the page sent requests. */
export async function openPage(t, options) {
  const browser = await chromium.launch({ executablePath: findProgram('chromium') });
  t.teardown(() => browser.close());
  const page = await browser.newPage(options);
  page.setDefaultTimeout(60_000);
  const [problems, origins] = [[], new Set()];
  page.on('pageerror', (error) => problems.push(error.message));
  page.on('console', (message) => {
    if (!/Failed to load resource.*( 40[134]| 503|ERR_)/.test(message.text())) problems.push(message.text());
  });
  page.on('request', (request) => origins.add(new URL(request.url()).origin));
  return {
    page,
    problems,
    origins,
    texts: (selector) => page.locator(selector).allTextContents(),
    shows: (selector, hasText) => page.locator(selector, { hasText }).first().waitFor(),
    async enter(label, text) {
      await page.getByLabel(label, { exact: true }).fill(text);
      await page.keyboard.press('Enter');
    },
  };
}
