from pathlib import Path

import nibabel
import numpy as np
import pytest
import trimesh

from tests.helpers import ORIENTATIONS, dice, ok, refused, save, write

CENTRE, RADIUS = np.array([31.0, -52, 103]), 15
LPS_CENTRE = CENTRE * (-1, -1, 1)


def distances(shape, affine):
    return np.linalg.norm(nibabel.affines.apply_affine(affine, np.moveaxis(np.indices(shape), 0, -1)) - CENTRE, axis=-1)


def ball(spacing):
    affine = np.diag([*spacing, 1.0])
    affine[:3, 3] = CENTRE - (20.3, 23.1, 21.4)
    return nibabel.Nifti1Image(
        (distances((45 // np.array(spacing)).astype(int), affine) < RADIUS).view(np.uint8), affine
    )


def check(mesh, centre=LPS_CENTRE, radius=RADIUS, roughness=0.05):
    assert mesh.is_watertight
    assert mesh.volume == pytest.approx(4 / 3 * np.pi * radius**3, rel=0.02)
    assert mesh.center_mass == pytest.approx(centre, abs=0.02 * radius)
    assert mesh.area == pytest.approx(4 * np.pi * radius**2, rel=roughness)  # stairs would add half


def test_a_balls_surface_is_closed_and_in_its_place_in_every_orientation():
    Path("masks").mkdir()
    for number, orientation in enumerate(ORIENTATIONS):
        nibabel.save(ball((1, 1.2, 3) if number % 2 else (1, 1, 1)).as_reoriented(orientation), f"masks/{number}.nii")
    ok("mesh", "-i", "masks", "-o", "meshes")
    for number in range(48):
        check(trimesh.load(f"meshes/{number}_1.stl"))
    assert b"SPACE=LPS" in Path("meshes/0_1.stl").read_bytes()[:80]


def test_obj_is_in_lps_and_glb_in_metres_with_y_up():
    nibabel.save(ball((1, 1, 1)), "a.nii")
    write("names.json", {"labels": {"left / kidney": 1}})
    for kind in ("obj", "glb"):
        ok("mesh", "-i", "a.nii", "-o", "meshes", "--format", kind, "--dataset-json", "names.json")
    check(trimesh.load("meshes/a_1_left_kidney.obj"))
    check(trimesh.load("meshes/a_1_left_kidney.glb", force="mesh"), np.array([-31, 103, -52]) / 1000, RADIUS / 1000)


def test_the_shape_between_thick_slices_is_rebuilt():
    thick = ball((1, 1, 5))
    core = distances(thick.shape, thick.affine) < 9
    save(Path("a.nii"), np.asarray(thick.dataobj) + core, thick.affine)
    ok("mesh", "-i", "a.nii", "-o", "meshes", "--save-volume")
    rebuilt = nibabel.load("meshes/volumes/a.nii.gz")
    assert rebuilt.header.get_zooms() == (1, 1, 1)
    mask, truth = np.asarray(rebuilt.dataobj), distances(rebuilt.shape, rebuilt.affine)
    assert dice(mask > 0, truth < RADIUS) > 0.01 + dice(thick.get_fdata().repeat(5, 2) > 0, truth < RADIUS)
    assert mask[truth < 11].all()  # no gap opens between the labels


@pytest.mark.parametrize("spacing", [(1, 1, 1), (1, 1, 6)])
def test_specks_threads_and_labels_at_the_edge_have_closed_surfaces(spacing):
    mask = np.zeros((20, 20, 8), np.uint8)
    mask[:6, :6, :3], mask[12, 12, 4], mask[:, 17, 6] = 1, 2, 3
    ok("mesh", "-i", save(Path("a.nii"), mask, np.diag([*spacing, 1])), "-o", "meshes")
    meshes = [trimesh.load(f"meshes/a_{value}.stl") for value in (1, 2, 3)]
    assert all(mesh.is_watertight and mesh.volume > 0 for mesh in meshes)
    assert meshes[2].extents[0] > 19


def test_a_mesh_that_the_user_has_changed_is_kept_and_a_bad_mask_stops_no_other():
    Path("masks").mkdir()
    nibabel.save(ball((2, 2, 2)), "masks/a.nii")
    ok("mesh", "-i", "masks", "-o", "meshes")
    Path("meshes/a_1.stl").write_text("mine")
    Path("masks/0.nii").write_text("")
    assert "0.nii is empty" in refused("mesh", "-i", "masks", "-o", "meshes")
    assert Path("meshes/a_1.stl").read_text() == "mine"
    assert trimesh.load("meshes/a_1.new.stl").is_watertight


def test_a_vessel_beside_an_organ_stays_and_a_flat_lesion_keeps_its_volume():
    mask = np.zeros((70, 40, 40), np.uint8)
    mask[:30, 5:35, 5:35] = mask[30:, 19:21, 19:21] = 1
    disc = np.zeros((40, 40, 5), np.uint8)
    disc[..., 2] = np.hypot(*(np.indices((40, 40)) - 20)) < 12
    save(Path("masks/organ.nii"), mask, np.eye(4))
    save(Path("masks/disc.nii"), disc, np.diag([0.8, 0.8, 5, 1]))
    ok("mesh", "-i", "masks", "-o", "meshes")
    assert trimesh.load("meshes/organ_1.stl").extents[0] > 69
    assert trimesh.load("meshes/disc_1.stl").volume == pytest.approx(disc.sum() * 3.2, rel=0.03)
    save(Path("masks/disc.nii"), 2 * disc)
    ok("mesh", "-i", "masks", "-o", "meshes")
    assert sorted(path.name for path in Path("meshes").glob("*.stl")) == ["disc_2.stl", "organ_1.stl"]
