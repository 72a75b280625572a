"""Small PDFs, written by hand so that the tests know exactly what each page shows."""


def pdf(*contents, box=(0, 0, 200, 100), page="", catalog="", trailer="", extra=()):
    """A page for each content stream. `extra` are objects 3, 4 and so on, for `page` and `catalog` to point at."""
    first = 3 + len(extra)
    kids = " ".join(f"{first + 2 * index} 0 R" for index in range(len(contents)))
    objects = [
        f"<< /Type /Catalog /Pages 2 0 R {catalog} >>",
        f"<< /Type /Pages /Kids [{kids}] /Count {len(contents)} >>",
        *extra,
    ]
    font = "/Resources << /Font << /F << /Type /Font /Subtype /Type1 /BaseFont /Helvetica >> >> >>"
    for content in contents:
        corners = " ".join(map(str, box))
        objects.append(
            f"<< /Type /Page /Parent 2 0 R /MediaBox [{corners}] {font} /Contents {len(objects) + 2} 0 R {page} >>"
        )
        objects.append(f"<< /Length {len(content)} >>\nstream\n{content}\nendstream")
    text, table = "%PDF-1.7\n", "0000000000 65535 f \n"
    for number, body in enumerate(objects, 1):
        table += f"{len(text):010d} 00000 n \n"
        text += f"{number} 0 obj\n{body}\nendobj\n"
    size = len(objects) + 1
    end = f"trailer\n<< /Size {size} /Root 1 0 R {trailer} >>\nstartxref\n{len(text)}\n%%EOF\n"
    return f"{text}xref\n0 {size}\n{table}{end}".encode()


def filled(red, green, blue, rectangle="0 0 9999 9999"):
    """The content that paints a rectangle, by default the whole page."""
    return f"{red} {green} {blue} rg {rectangle} re f"


def written(text):
    return f"BT /F 24 Tf 20 40 Td ({text}) Tj ET"
