"""Prompts for the speculation benchmark: edits, whose answers quote them, and open questions."""

_CODE = '''\
def summarize_orders(orders, minimum_total=0):
    """Return the number of orders and the revenue for each customer."""
    result = {}
    for order in orders:
        total = sum(item["price"] * item["quantity"] for item in order["items"])
        if total < minimum_total:
            continue
        name = order["customer"].strip().lower()
        if name not in result:
            result[name] = {"orders": 0, "revenue": 0.0}
        result[name]["orders"] += 1
        result[name]["revenue"] += total
    return result
'''
_LETTER = """\
The library on Mill Street will close for repairs on Monday and will open again three weeks later. During \
that time, borrowed books can be returned to the box beside the town hall, and no fines will be charged. The \
reading group that meets on Monday evenings will move to the back room of the bakery. Members who have \
reserved a book will get a message as soon as it can be collected. We thank all of our readers for their \
patience, and we look forward to welcoming them to a warmer and brighter building."""
_SETTINGS = """\
{
  "name": "inventory-service",
  "port": 8080,
  "database": {"host": "localhost", "user": "inventory", "pool_size": 10, "timeout_seconds": 30},
  "logging": {"level": "info", "file": "logs/inventory.log", "rotate_daily": true},
  "features": ["search", "export", "low_stock_alerts"]
}
"""

EDITS = [
    f"```python\n{_CODE}```\nRewrite this function with the argument `minimum_total` renamed to `limit`.",
    f'{_LETTER}\n\nRepeat the text above word for word, but replace "Monday" with "Thursday".',
    f"```json\n{_SETTINGS}```\nChange the port to 9090 and the level to debug, and show the whole JSON.",
]
CHATS = [
    "Why do leaves change color in autumn? Explain it to a curious teenager.",
    "I have a free weekend and little money. What could I do that I would remember for a long time?",
    "What should I think about before I adopt a dog?",
]
